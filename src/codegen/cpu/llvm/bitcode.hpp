// An LLVM_IR artifact: one module of kernels, followed by a block with the package, which LLVM's tools skip.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ferrule::cpu {

/// Each text defines the function of its position.
std::string to_bitcode(const std::string& architecture, const std::vector<std::string>& functions,
                       std::string_view metadata);
std::string with_package(const std::string& bitcode, std::string_view package);

struct BitcodeParts {
  std::string_view bitcode;
  std::string_view package;  ///< Empty if the file is truncated, or has none.
};
/// Nothing unless the file is bitcode.
std::optional<BitcodeParts> parts_of_bitcode(std::string_view file);

/// The text of a module for each of these functions.
std::vector<std::string> functions_in(std::string_view bitcode, const std::vector<int>& numbers);

}  // namespace ferrule::cpu
