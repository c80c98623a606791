#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>

#include "commands.hpp"
#include "feeds.hpp"
#include "ferrule/error.hpp"
#include "print.hpp"

namespace ferrule::cli {
namespace {

// Fewer runs than this give no useful percentiles, however slow the model.
constexpr std::size_t fewest_runs = 10;

/// The milliseconds that each run took, in rising order.
std::vector<double> time_runs(const Model& model, const Feeds& feeds, const BenchFlags& flags) {
  using Clock = std::chrono::steady_clock;
  for (int i = 0; i < flags.warmup; ++i) model.run(feeds);
  const std::size_t least_runs = flags.runs > 0 ? static_cast<std::size_t>(flags.runs) : fewest_runs;
  const double least_time = flags.runs > 0 ? 0 : flags.seconds * 1e3;
  std::vector<double> times;
  for (double total = 0; times.size() < least_runs || total < least_time; total += times.back()) {
    const Clock::time_point start = Clock::now();
    model.run(feeds);
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times;
}

Json latency_of(const std::vector<double>& sorted) {
  const auto percentile = [&](double share) {
    return sorted[static_cast<std::size_t>(std::lround(share * static_cast<double>(sorted.size() - 1)))];
  };
  return {{"min", sorted.front()},
          {"p50", percentile(0.5)},
          {"p90", percentile(0.9)},
          {"p99", percentile(0.99)},
          {"max", sorted.back()}};
}

std::size_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::size_t>(usage.ru_maxrss) * 1024;
}

Json to_json(const Report& report, const Feeds& feeds, const std::vector<double>& times, std::size_t resident_bytes) {
  Json shapes = Json::object();
  for (const auto& [name, tensor] : feeds) shapes[name] = tensor.shape();
  return {{"target", report.target},
          {"inputs", shapes},
          {"compile_seconds", report.compile_seconds},
          {"kernels", report.kernels.size()},
          {"distinct_kernels", report.distinct_kernels},
          {"runs", times.size()},
          {"latency_ms", latency_of(times)},
          {"specialized_on", report.specialized_on},
          {"weight_bytes", report.weight_bytes},
          {"peak_resident_bytes", resident_bytes}};
}

Json to_json(const KernelProfile& row) {
  return {{"kind", row.kernel.kind},
          {"nodes", row.kernel.nodes},
          {"shape", row.shape},
          {"depth", row.depth},
          {"seconds", row.seconds},
          {"flops", row.flops},
          {"bytes", row.bytes},
          {"peak_flops_per_second", row.peak_flops_per_second},
          {"peak_bytes_per_second", row.peak_bytes_per_second},
          {"share_of_limit", row.share_of_limit()},
          {"is_cached", row.is_cached()}};
}

Json to_json(const std::vector<KernelProfile>& profile) {
  Json rows = Json::array();
  for (const KernelProfile& row : profile) rows.push_back(to_json(row));
  return rows;
}

Json to_json(const std::vector<KernelGroup>& groups) {
  Json rows = Json::array();
  for (const auto& [total, launches] : groups) rows.emplace_back(to_json(total))["launches"] = launches;
  return rows;
}

void print_summary(const Report& report, const Feeds& feeds, const std::vector<double>& times,
                   std::size_t resident_bytes) {
  for (const auto& [name, tensor] : feeds) fmt::print("input    {}: {}\n", name, type_text(tensor));
  if (report.specialized_on.empty()) {
    fmt::print("compile  {:.2f} s for {}: {} kernels, {} distinct\n", report.compile_seconds, report.target,
               report.kernels.size(), report.distinct_kernels);
  } else {
    fmt::print("compile  for {}, once for each value of {}\n", report.target, fmt::join(report.specialized_on, ", "));
  }
  fmt::print("latency ");
  const Json latency = latency_of(times);
  for (const auto& entry : latency.items()) fmt::print(" {} {:.4g} ", entry.key(), entry.value().get<double>());
  fmt::print("ms, over {} runs\n", times.size());
  fmt::print("memory   {:.1f} MB of weights, {:.1f} MB resident at the peak (mapped files included)\n",
             static_cast<double>(report.weight_bytes) / 1e6, static_cast<double>(resident_bytes) / 1e6);
}

std::string nodes_text(const std::vector<std::string>& nodes) {
  if (nodes.size() < 2) return nodes.empty() ? "" : nodes.front();
  return fmt::format("{} ... {} ({} nodes)", nodes.front(), nodes.back(), nodes.size());
}

/// Such as "1x128x384 over 1536".
std::string shape_text(const KernelProfile& row) {
  if (row.code < 0) return "";
  const std::string results = row.shape.empty() ? "1" : fmt::to_string(fmt::join(row.shape, "x"));
  return row.depth.empty() ? results : fmt::format("{} over {}", results, fmt::join(row.depth, "x"));
}

std::string limit_text(const KernelProfile& row) {
  if (row.code < 0) return "";
  return row.is_cached() && row.flops == 0 ? "cached" : fmt::format("{:.0f}", 100 * row.share_of_limit());
}

void print_profile(const std::vector<KernelProfile>& profile) {
  KernelProfile total{.kernel = {.kind = "total"}};
  std::size_t shape_width = std::string_view("shape").size();
  for (const KernelProfile& row : profile) {
    total.seconds += row.seconds;
    total.flops += row.flops;
    total.bytes += row.bytes;
    shape_width = std::max(shape_width, shape_text(row).size());
  }
  const auto ratio = [](double amount, double seconds) { return seconds > 0 ? amount / seconds : 0; };
  const auto print_group = [&](const KernelGroup& group) {
    const KernelProfile& row = group.total;
    fmt::print("{:<10} {:>5} {:>10.1f} {:>6.1f} {:>9.1f} {:>8.1f} {:>8}  {:<{}}  {}\n", row.kernel.kind, group.launches,
               row.seconds * 1e6, 100 * ratio(row.seconds, total.seconds), ratio(row.flops, row.seconds) / 1e9,
               ratio(row.bytes, row.seconds) / 1e9, limit_text(row), shape_text(row), shape_width,
               nodes_text(row.kernel.nodes));
  };
  fmt::print("\n{:<10} {:>5} {:>10} {:>6} {:>9} {:>8} {:>8}  {:<{}}  {}\n", "kernel", "count", "us", "%", "GFLOP/s",
             "GB/s", "% limit", "shape", shape_width, "nodes of the first");
  std::ranges::for_each(group_kernels(profile), print_group);
  print_group({total, profile.size()});
  if (profile.empty()) return;
  const KernelProfile& largest = *std::ranges::max_element(
      profile, {}, [](const KernelProfile& row) { return std::pair(row.flops, row.peak_bytes_per_second); });
  fmt::print("\nmeasured limits: {:.0f} GFLOP/s for the largest product's types, and {:.1f} GB/s of memory\n",
             largest.peak_flops_per_second / 1e9, largest.peak_bytes_per_second / 1e9);
  fmt::print("cached: faster than memory, since its data was in a cache\n");
}

/// Chrome's trace format, with each kernel's median time, one after the other.
void save_trace(const std::vector<KernelProfile>& profile, const std::filesystem::path& path) {
  Json events = Json::array();
  double start = 0;
  for (const Json& row : to_json(profile)) {
    const double microseconds = row["seconds"].get<double>() * 1e6;
    events.push_back({{"name", row["nodes"].empty() ? row["kind"] : row["nodes"].front()},
                      {"cat", row["kind"]},
                      {"ph", "X"},
                      {"ts", start},
                      {"dur", microseconds},
                      {"pid", 1},
                      {"tid", 1},
                      {"args", row}});
    start += microseconds;
  }
  std::ofstream file(path);
  file << Json{{"traceEvents", events}}.dump(-1, ' ', false, Json::error_handler_t::replace) << std::flush;
  if (!file) throw Error(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
}

}  // namespace

void bench_command(const Call& call, const InputFlags& inputs, const BenchFlags& flags) {
  const Model model = call.open();
  const Feeds feeds = make_feeds(model.manifest(), inputs, call.options);
  const std::vector<double> times = time_runs(model, feeds, flags);
  // Before the profile, whose probe of the memory's speed is larger than many models.
  const std::size_t resident_bytes = peak_resident_bytes();
  const auto profile = flags.profile || !flags.trace.empty() ? model.profile(feeds) : std::vector<KernelProfile>();
  if (!flags.trace.empty()) save_trace(profile, flags.trace);
  if (call.json) {
    Json result = to_json(model.report(), feeds, times, resident_bytes);
    result["report"] = Json::parse(ferrule::to_json(model.report()));
    if (flags.profile) result.update({{"profile", to_json(profile)}, {"groups", to_json(group_kernels(profile))}});
    print_json(result);
  } else {
    print_summary(model.report(), feeds, times, resident_bytes);
    if (flags.profile) print_profile(profile);
  }
}

}  // namespace ferrule::cli
