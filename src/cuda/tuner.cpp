#include "cuda/tuner.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <sstream>

#include "runtime/backend.hpp"

namespace ferrule::cuda {

/// Results of this process, for the layers that repeat. Each says how many candidates it was chosen from.
struct Remembered {
  std::mutex mutex;
  std::map<std::string, std::string> results;
};

namespace {

constexpr Int max_blocks = INT32_MAX;

std::size_t candidates_for(const CompileOptions& options) {
  constexpr std::array<std::size_t, 5> by_level{1, 4, 8, 16, 16};
  constexpr std::array level_by_effort{0, 0, 2, 3};
  const int level = options.autotune_level() >= 0 ? options.autotune_level() : level_by_effort.at(options.effort());
  return options.exhaustive_tiling_search() ? INT32_MAX : by_level.at(level);
}

// Tilings add in different orders, so they agree only to rounding.
bool agree(const Tensor& a, const Tensor& b) {
  double difference = 0;
  double size = 0;
  for (Int i = 0, count = a.size(); i < count; ++i) {
    const double x = to_double(element(a, i), a.dtype());
    const double y = to_double(element(b, i), b.dtype());
    if (std::isnan(x) != std::isnan(y)) return false;
    if (!std::isfinite(x) || !std::isfinite(y)) continue;
    difference += (x - y) * (x - y);
    size += x * x;
  }
  return difference <= size * 1e-4;
}

}  // namespace

void configure(Launch& launch, const LoadedKernel& kernel, const Choice& choice, std::span<const Int> sizes) {
  const Schedule& schedule = kernel.schedules[choice.schedule];
  const Int blocks = runtime::evaluate_for(schedule.blocks, sizes) * choice.split;
  if (blocks > max_blocks)
    fail<InputError>("these inputs need {} blocks in one kernel, and CUDA allows {}", blocks, max_blocks);
  launch.function = kernel.functions[choice.schedule];
  launch.shape.grid[0] = blocks;
  launch.shape.block[0] = schedule.threads;
  launch.shape.shared_bytes = schedule.shared_bytes;
  launch.cluster = choice.split;
}

Tuner::Tuner(const CompileOptions& options)
    : candidates_(candidates_for(options)),
      checks_results_(options.autotune_level() == 4),
      is_verbose_(options.verbose()),
      cache_(options),
      remembered_(std::make_shared<Remembered>()) {}

Choice Tuner::choose(const Gpu& gpu, const lir::Kernel& product, const LoadedKernel& kernel,
                     std::vector<Choice> choices, std::span<const Int> sizes, Launch launch, const Tensor& output,
                     Handle stream) const {
  choices.resize(std::min(choices.size(), candidates_));
  const std::string key = fmt::format("tuning {} {} {} {}", gpu.name, kernel.hash, sizes, checks_results_);
  const std::scoped_lock lock(remembered_->mutex);
  std::string& result = remembered_->results[key];
  if (result.empty()) result = cache_.find(key).value_or("");
  Choice best = choices.front();
  std::size_t tried = 0;
  std::istringstream(result) >> tried >> best.schedule >> best.split;
  if (tried >= choices.size()) return best;

  double least = INFINITY;
  std::optional<Tensor> expected;
  std::string log;
  for (const Choice& choice : choices) {
    configure(launch, kernel, choice, sizes);
    const double seconds = std::min(seconds_for(gpu, launch, stream), seconds_for(gpu, launch, stream));
    const auto& [rows, columns, stages] = kernel.schedules[choice.schedule].tiling;
    log += fmt::format(" {}x{}x{}/{}={:.2f}", rows, columns, stages, choice.split, seconds * 1e6);
    if (checks_results_) {
      const Tensor computed = gpu.transfer(output, {}, stream);
      ensure(agree(expected.value_or(computed), computed), "two tilings of a product disagree:" + log);
      expected = expected.value_or(computed);
    }
    if (seconds < least) best = choice;
    least = std::min(least, seconds);
  }
  if (is_verbose_) {
    Ints extents;
    for (const Expr extent : product.extents) extents.push_back(runtime::evaluate_for(extent, sizes));
    fmt::print(stderr, "ferrule: tuned {}, in microseconds:{}\n", extents, log);
  }
  result = fmt::format("{} {} {}", choices.size(), best.schedule, best.split);
  cache_.keep(key, result);
  return best;
}

void Tuner::show_progress(std::size_t done, std::size_t total) const {
  constexpr std::size_t width = 30;
  if (is_verbose_ || isatty(STDERR_FILENO) == 0) return;
  if (done == total) return fmt::print(stderr, "\r\x1b[K");
  fmt::print(stderr, "\rtuning [{:<{}}] {}/{}", std::string(done * width / total, '#'), width, done, total);
}

}  // namespace ferrule::cuda
