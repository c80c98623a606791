// Makes a NATIVE artifact with LLD, in this process.
#pragma once

#include "codegen/cpu/target.hpp"

namespace ferrule::cpu {

/// The symbol of an artifact's function.
std::string function_name(std::size_t number);

/// Each object defines the function of its position. Gives the bytes of a shared library.
std::string link_artifact(const std::string& architecture, const std::vector<std::string>& objects,
                          std::string_view package, std::string_view metadata);

/// An LLVM IR global with these bytes.
std::string global_bytes(std::string_view name, std::string_view bytes, std::string_view attributes = "");

}  // namespace ferrule::cpu
