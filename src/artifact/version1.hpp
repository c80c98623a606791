#pragma once

#include "runtime/format/package.hpp"

namespace ferrule::artifact {

/// Reads the content of a package of format version 1, as today's programs.
runtime::Package read_version1(std::string_view content);

}  // namespace ferrule::artifact
