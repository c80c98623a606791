#pragma once

#include "cuda/schedules.hpp"

namespace ferrule::cuda {

/// Names NVRTC's version, the options and the skeletons: all that a cubin depends on beside its source.
std::string compile_recipe(const Target& target, bool approximates);

/// Thread-safe. With `approximates`, f32 division and square roots may be off by two units in the last place,
/// and `exp` by a few more.
std::string compile_to_cubin(const std::string& source, const Target& target, bool approximates);

}  // namespace ferrule::cuda
