#include "runtime/devices/cuda/tensor_map.hpp"

#include <algorithm>
#include <bit>

#include "runtime/devices/cuda/api.hpp"

namespace ferrule::cuda {

BoundTensorMap::BoundTensorMap(const TensorMap& map, std::span<const Int> scalars)
    : argument_(map.argument), offset_bytes_(runtime::evaluate_for(map.offset_bytes, scalars)) {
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
  api().encode_tensor_map(&encoded, element_type, tensor_map_rank, arguments[argument_] + offset_bytes_,
                          extents_.data(), &strides_[1], box_.data(), every_element.data(), no_interleave,
                          swizzle_128_bytes, fetch_256_bytes, fill_with_zeros);
  return encoded;
}

}  // namespace ferrule::cuda
