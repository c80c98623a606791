#pragma once

#include "runtime/backend.hpp"

namespace ferrule::cpu {

std::unique_ptr<runtime::Backend> make_backend(const CompileOptions& options);

}  // namespace ferrule::cpu
