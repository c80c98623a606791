// Autotuning: times the ways that a device has to run a launch, and remembers the fastest in the kernel cache.
#pragma once

#include "ferrule/options.hpp"
#include "runtime/executor.hpp"

namespace ferrule::codegen {

/// How many of a launch's choices the options want timed.
std::size_t tuning_candidates(const CompileOptions& options);

/// Null where the options trust estimates.
std::shared_ptr<const runtime::Tuner> make_tuner(const CompileOptions& options);

}  // namespace ferrule::codegen
