#pragma once

#include "runtime/backend.hpp"

namespace ferrule::cuda {

/// Needs a GPU at once if the target is "host", and otherwise only when something is to run.
std::unique_ptr<runtime::Backend> make_backend(const CompileOptions& options);

}  // namespace ferrule::cuda
