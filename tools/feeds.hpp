#pragma once

#include "commands.hpp"

namespace ferrule::cli {

/// Reads the inputs that have a file, and draws the others from the seed. A symbol gets its size from `--dim` or from
/// a file; failing both it is 1, with a note on standard error.
Feeds make_feeds(const Manifest& manifest, const InputFlags& flags, const CompileOptions& options);

/// The values that these inputs give to symbols.
DimBinding sizes_in(const Feeds& feeds, const Manifest& manifest);

/// The same numbers in another type, by the library's own rules for each format.
Tensor converted(const Tensor& tensor, DType dtype);

}  // namespace ferrule::cli
