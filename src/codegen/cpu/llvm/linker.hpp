// Makes a NATIVE artifact with LLD, in this process, and finds its package again.
#pragma once

#include <optional>

#include "codegen/cpu/target.hpp"

namespace ferrule::cpu {

/// The symbol of an artifact's function.
std::string function_name(std::size_t number);

/// Each object defines the function of its position. Gives the bytes of a shared library.
std::string link_artifact(const std::string& architecture, const std::vector<std::string>& objects,
                          std::string_view package, std::string_view metadata);

/// Nothing unless the file is ELF. Empty if it is truncated, or has no package.
std::optional<std::string_view> package_in_library(std::string_view file);

/// An LLVM IR global with these bytes.
std::string global_bytes(std::string_view name, std::string_view bytes, std::string_view attributes = "");

}  // namespace ferrule::cpu
