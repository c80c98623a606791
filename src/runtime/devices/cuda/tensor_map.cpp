#include "runtime/devices/cuda/tensor_map.hpp"

#include <algorithm>
#include <bit>

#include "runtime/devices/cuda/api.hpp"

namespace ferrule::cuda {

BoundTensorMap::BoundTensorMap(const TensorMap& map, std::span<const Int> scalars)
    : argument_(map.argument), offset_bytes_(runtime::evaluate_for(map.offset_bytes, scalars)), slides_(map.slides) {
  extents_.fill(map.dimensions.empty() ? 0 : 1);
  for (std::size_t i = 0; i < map.dimensions.size(); ++i) {
    extents_.at(i) = runtime::evaluate_for(map.dimensions[i].extent, scalars);
    strides_.at(i) = runtime::evaluate_for(map.dimensions[i].stride_bytes, scalars);
    box_.at(i) = map.dimensions[i].box;
  }
}

BoundTensorMap::Encoded BoundTensorMap::encode(std::span<const Int> arguments) const {
  constexpr int no_interleave = 0;
  constexpr int swizzle_128_bytes = 3;
  constexpr int fetch_256_bytes = 3;
  constexpr int fill_with_zeros = 0;
  constexpr std::array<std::uint32_t, tensor_map_rank> every_element{1, 1, 1, 1, 1};
  Encoded encoded;
  // No kernel loads from a map that is empty.
  if (std::ranges::count(extents_, 0) > 0) return encoded;
  // The driver numbers its unsigned types by size.
  const int element_type = std::countr_zero(strides_[0]);
  const Int address = arguments[argument_] + offset_bytes_;
  if (!slides_.empty()) {
    const std::array lower{slides_[0].lower, slides_[1].lower};
    const std::array upper{slides_[0].upper, slides_[1].upper};
    const std::array<int, 4> steps{1, slides_[0].stride, slides_[1].stride, 1};
    api().encode_window_map(&encoded, element_type, steps.size(), address, extents_.data(), &strides_[1], lower.data(),
                            upper.data(), box_[0], box_[1], steps.data(), no_interleave, swizzle_128_bytes,
                            fetch_256_bytes, fill_with_zeros);
    return encoded;
  }
  api().encode_tensor_map(&encoded, element_type, tensor_map_rank, address, extents_.data(), &strides_[1], box_.data(),
                          every_element.data(), no_interleave, swizzle_128_bytes, fetch_256_bytes, fill_with_zeros);
  return encoded;
}

}  // namespace ferrule::cuda
