#include "runtime/devices/vulkan/barriers.hpp"

#include <algorithm>

namespace ferrule::vulkan {
namespace {

struct Range {
  Int start;
  Int end;
  bool is_written;

  bool conflicts_with(const Range& other) const {
    return (is_written || other.is_written) && std::max(start, other.start) < std::min(end, other.end);
  }
};

}  // namespace

std::vector<bool> barriers_before(std::span<const runtime::Dispatch> dispatches,
                                  std::span<const runtime::Kernel> kernels, const std::vector<bool>& uses_scratch) {
  std::vector<bool> barriers;
  std::vector<Range> in_flight;
  std::vector<Range> own;
  for (const runtime::Dispatch& dispatch : dispatches) {
    own.clear();
    // No buffer has this address.
    if (uses_scratch[barriers.size()]) own.push_back({-2, -1, true});
    for (std::size_t i = 0; const runtime::Kernel::Use& use : kernels[dispatch.launch->kernel].uses) {
      own.push_back({dispatch.addresses[i], dispatch.addresses[i] + dispatch.bytes[i], use.stores > 0});
      ++i;
    }
    const auto conflict = std::ranges::find_first_of(in_flight, own, &Range::conflicts_with);
    barriers.push_back(conflict != in_flight.end());
    if (barriers.back()) in_flight.clear();
    in_flight.insert(in_flight.end(), own.begin(), own.end());
  }
  return barriers;
}

}  // namespace ferrule::vulkan
