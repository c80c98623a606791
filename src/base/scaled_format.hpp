// The number formats that scaled quantization rounds to.
#pragma once

#include <optional>
#include <string_view>

#include "ferrule/dtype.hpp"

namespace ferrule {

struct ScaledFormat {
  int mantissa_bits;
  int bias;
  double largest;
  std::optional<DType> dtype;  ///< The element type that holds it, if there is one.
};

/// int8, a named float, or any fNeXmY with X >= 1 and N = 1 + X + Y <= 8.
std::optional<ScaledFormat> scaled_format_named(std::string_view name);

}  // namespace ferrule
