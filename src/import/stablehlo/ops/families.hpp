// Each file in this folder converts one family of ops, and lists them at its end.
#pragma once

#include "import/stablehlo/call.hpp"

namespace ferrule::stablehlo {

/// What a converter gives: one value or several.
struct Results {
  Results(Value value) : items{value} {}
  Results(Item item) : items{item} {}
  Results(Items all) : items(std::move(all)) {}

  Items items;
};

using Conversion = std::function<Results(Call&)>;

struct Converter {
  enum OnComplex : std::uint8_t {
    refused,
    each_part,  ///< The conversion runs on the real parts, and again on the imaginary ones.
    handled,    ///< The conversion reads both parts itself.
  };

  Conversion conversion;
  OnComplex on_complex = refused;
};
/// An op's name, or `@` and the target of a custom call.
using Converters = std::map<std::string, Converter, std::less<>>;

Converters complex_ops();
Converters control_ops();
Converters convolution_ops();
Converters elementwise_ops();
Converters indexing_ops();
Converters linear_algebra_ops();
Converters movement_ops();
Converters product_ops();
Converters reduction_ops();
Converters sorting_ops();
Converters window_ops();
/// The elementwise ops that do more with complex operands than treat each part alone.
std::map<std::string, Conversion, std::less<>> complex_arithmetic();

/// Null if there is none.
const Converter* converter_for(std::string_view key);
/// Of an op with no converter.
std::string_view why_refused(std::string_view key);
Items convert(const Converter& converter, Call& call);

// What several families share.

/// Makes the operands of an elementwise op agree in the spelling of their sizes. Those with no axes stay so.
void conform_operands(Call& call);
/// As `stablehlo.convert`: a float that an integer type cannot hold saturates, and NaN is 0.
Value converted(Builder& b, Value x, DType to);
/// The softmax that `x / divisor` is the last step of. Null if it is not.
Value as_softmax(Builder& b, Value x, Value divisor);
/// As `stablehlo.pad`, which can also put elements between those of `x`.
Value padded(Builder& b, Value x, Value fill, const Exprs& before, const Exprs& after, const Exprs& between);
/// As `stablehlo.dynamic_slice`.
Value window_at(Builder& b, Value x, const Values& starts, const Shape& shape);
/// A product of operands that may be complex, from that of real ones.
Item bilinear(Builder& b, const Item& x, const Item& y, const std::function<Value(Value, Value)>& product);

}  // namespace ferrule::stablehlo
