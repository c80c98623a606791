// Reads types and attributes.
#pragma once

#include "import/mlir/scanner.hpp"
#include "import/stablehlo/syntax.hpp"

namespace ferrule::stablehlo {

using mlir::Scanner;

TensorType read_type(Scanner& in);
/// One type, or several in parentheses.
std::vector<TensorType> read_types(Scanner& in);
/// `@name` or `@"name"`, without the `@`.
std::string read_symbol(Scanner& in);

/// A number's type is left unread, since in an op's own syntax a colon starts the op's types.
Attribute read_attribute(Scanner& in, int depth = 0);
/// Empty unless a `{` comes next.
Attributes read_dictionary(Scanner& in, int depth = 0);
/// A convolution's `[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`, as three lists of words.
Attribute read_layouts(Scanner& in);

}  // namespace ferrule::stablehlo
