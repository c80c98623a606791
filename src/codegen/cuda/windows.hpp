// Recognizes a convolution's left operand, which TMA can load in its im2col mode.
#pragma once

#include <array>

#include "codegen/cuda/printer.hpp"
#include "runtime/devices/cuda/tensor_map.hpp"

namespace ferrule::cuda {

/// Padded windows that slide over images whose channels are contiguous, and fill whole stages.
struct Windows {
  struct Axis {
    Expr size = 1;
    Expr positions = 1;
    Expr pixel_distance;  ///< In elements.
    Int taps = 1;
    int dilation = 1;
    TensorMap::Slide slide;
  };
  int buffer;
  Int element_bytes;
  Int channels;
  Expr images;
  Expr image_distance;
  std::array<Axis, 2> axes;  ///< The width and the height.
};

/// It does so by the operand's offset and guards, so it does not matter which ops made them.
std::optional<Windows> as_windows(const lir::Kernel& product);

TensorMap window_map(const Windows& windows, int box_rows);
/// Prints `window_of()` and `tap_of()`, for persistent.cuh.
void print_windows(Code& code, const lir::Kernel& product, const Windows& windows);

}  // namespace ferrule::cuda
