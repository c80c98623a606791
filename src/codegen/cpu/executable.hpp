#pragma once

#include "runtime/backend.hpp"

namespace ferrule::cpu {

/// The stretch must outlive the result, and have its functions loaded.
std::unique_ptr<runtime::Executable> make_executable(const runtime::Stretch& stretch, int threads,
                                                     runtime::LimitsFor limits = {});

}  // namespace ferrule::cpu
