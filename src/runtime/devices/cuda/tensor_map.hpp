// Tensor maps: how a buffer looks to Hopper's copy engine (TMA), which moves boxes of it to shared memory.
#pragma once

#include <array>

#include "runtime/program.hpp"

namespace ferrule::cuda {

constexpr int tensor_map_rank = 5;

/// In terms of a kernel's scalars. The first dimension is contiguous, and 128 bytes of it are in a box.
struct TensorMap {
  struct Dimension {
    Expr extent;
    Expr stride_bytes;
    int box = 1;
  };
  /// Along one axis of an image: from where to where past its ends windows may start, and their distance.
  struct Slide {
    int lower = 0;
    int upper = 0;
    int stride = 1;
  };
  int argument = -1;  ///< Of a map that the kernel does not use.
  Expr offset_bytes;
  std::vector<Dimension> dimensions;
  /// For the im2col mode, along the width and the height. The dimensions are then the channels, those two and the
  /// images, and the second's box counts windows.
  std::vector<Slide> slides;
};

/// For one set of sizes. Its address may still change.
class BoundTensorMap {
 public:
  struct alignas(64) Encoded {
    std::array<std::uint64_t, 16> opaque{};
  };

  BoundTensorMap(const TensorMap& map, std::span<const Int> scalars);
  Encoded encode(std::span<const Int> arguments) const;

 private:
  int argument_;
  Int offset_bytes_;
  std::vector<TensorMap::Slide> slides_;
  std::array<std::uint64_t, tensor_map_rank> extents_{};
  std::array<std::uint64_t, tensor_map_rank> strides_{};
  std::array<std::uint32_t, tensor_map_rank> box_{};
};

}  // namespace ferrule::cuda
