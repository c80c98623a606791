#pragma once

#include "codegen/backend.hpp"

namespace ferrule::cuda {

/// Needs a GPU at once if the target is "host", and otherwise only when something is to run.
std::unique_ptr<codegen::Backend> make_backend(const CompileOptions& options);

/// Gives the kernels code of their own, with PTX beside their cubins.
void add_ptx(runtime::Program& program, const CompileOptions& options);

}  // namespace ferrule::cuda
