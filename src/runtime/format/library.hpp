// The two sections that Ferrule adds to the shared library of a NATIVE artifact.
#pragma once

#include <optional>
#include <string>

namespace ferrule::runtime {

constexpr const char* package_section = ".ferrule";
/// The hash of the library's other code and data. Stripping changes none of those.
constexpr const char* checksum_section = ".ferrule.sum";

/// Nothing unless the file is ELF. Empty if it is truncated, or has no package.
std::optional<std::string_view> package_in_library(std::string_view file);

/// Fills in the checksum, which must have its section.
void seal_library(std::string& file);
/// Throws `ArtifactError` if the library has a checksum that it does not match.
void check_library(std::string_view file);

}  // namespace ferrule::runtime
