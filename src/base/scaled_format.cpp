#include "base/scaled_format.hpp"

#include <cmath>

#include "base/check.hpp"

namespace ferrule {

std::optional<ScaledFormat> scaled_format_named(std::string_view name) {
  // The integers below 128 are the subnormals of a float with seven bits of mantissa.
  if (name == "int8") return ScaledFormat{7, -6, 127, DType::i8};
  // These four give some codes to NaN and infinity.
  if (name == "f8e4m3") return ScaledFormat{3, 7, 448, DType::f8e4m3};
  if (name == "f8e5m2") return ScaledFormat{2, 15, 57344, DType::f8e5m2};
  if (name == "f8e4m3fnuz") return ScaledFormat{3, 8, 240, DType::f8e4m3fnuz};
  if (name == "f8e5m2fnuz") return ScaledFormat{2, 16, 57344, DType::f8e5m2fnuz};
  for (int exponent_bits = 1; exponent_bits < 8; ++exponent_bits) {
    for (int mantissa_bits = 0; exponent_bits + mantissa_bits < 8; ++mantissa_bits) {
      if (name != fmt::format("f{}e{}m{}", 1 + exponent_bits + mantissa_bits, exponent_bits, mantissa_bits)) continue;
      const int bias = (1 << (exponent_bits - 1)) - 1;
      return ScaledFormat{mantissa_bits, bias,
                          std::ldexp(2 - std::ldexp(1, -mantissa_bits), (1 << exponent_bits) - 1 - bias)};
    }
  }
  return std::nullopt;
}

}  // namespace ferrule
