// All that the passes know about a back end.
#pragma once

#include <functional>

#include "base/number.hpp"

namespace ferrule::passes {

struct Traits {
  /// The types that an f32 product wants its operands stored in. Those of half-precision products are listed too.
  std::function<DType(DType product)> activation_storage;
  std::function<DType(DType product)> weight_storage;
  /// The right operand of a product with `columns` columns is packed in panels this wide. Without this function it is
  /// read as the left one is, along its depth.
  std::function<Int(Int columns)> panel_width;
  /// Operands are read in aligned pieces of this many bytes.
  Int operand_alignment = 1;
  std::function<bool(DType product, Int key_width, Int value_width)> fuses_attention;
  bool has_winograd = false;
};

}  // namespace ferrule::passes
