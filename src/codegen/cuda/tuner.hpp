#pragma once

#include "codegen/cuda/choices.hpp"
#include "codegen/cuda/schedules.hpp"
#include "ferrule/options.hpp"

namespace ferrule::cuda {

/// How many schedules are worth compiling for each product.
Breadth breadth_for(const CompileOptions& options);

/// Null where the options trust estimates.
std::shared_ptr<const Tuner> make_tuner(const CompileOptions& options);

}  // namespace ferrule::cuda
