#pragma once

#include "codegen/backend.hpp"
#include "codegen/cpu/target.hpp"
#include "runtime/devices/cpu/driver.hpp"

namespace ferrule::cpu {

/// An object for each module of LLVM IR, through the cache.
std::vector<std::string> compile_all(const std::vector<std::string>& sources, const Target& target,
                                     const CompileOptions& options);

std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options);

}  // namespace ferrule::cpu
