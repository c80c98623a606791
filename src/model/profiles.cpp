// Reading a profile.
#include <map>

#include "ferrule/report.hpp"

namespace ferrule {

double KernelProfile::share_of_limit() const {
  if (seconds <= 0 || peak_bytes_per_second <= 0) return 0;
  const double arithmetic = std::min(flops / peak_flops_per_second / seconds, 1.0);
  if (is_cached()) return flops > 0 ? arithmetic : 1;
  return std::max(arithmetic, std::min(bytes / peak_bytes_per_second / seconds, 1.0));
}

std::vector<KernelGroup> group_kernels(const std::vector<KernelProfile>& profile) {
  using Sizes = std::vector<std::int64_t>;
  std::map<std::tuple<std::string, int, double, Sizes, Sizes, std::vector<std::string>>, std::size_t> places;
  std::vector<KernelGroup> groups;
  for (const KernelProfile& row : profile) {
    // Steps of the host have no code to compare, so only their nodes tell them apart.
    const auto nodes = row.code < 0 ? row.kernel.nodes : std::vector<std::string>();
    // Products that differ only in the numbers of their epilogues, as quantized layers do, are the same to a reader.
    const int code = row.flops > 0 ? 0 : row.code;
    const auto [place, is_new] =
        places.try_emplace({row.kernel.kind, code, row.bytes, row.shape, row.depth, nodes}, groups.size());
    if (is_new) {
      groups.push_back({row, 1});
      continue;
    }
    auto& [total, launches] = groups[place->second];
    total.seconds += row.seconds;
    total.flops += row.flops;
    total.bytes += row.bytes;
    ++launches;
  }
  std::ranges::stable_sort(groups, std::greater(), [](const KernelGroup& group) { return group.total.seconds; });
  return groups;
}

}  // namespace ferrule
