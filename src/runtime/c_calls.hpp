// What the library's C interface and that of a NATIVE artifact share.
#pragma once

#include "runtime/executor.hpp"
#include "runtime/format/files.hpp"

namespace ferrule::runtime {

/// Throws what `guarded` reports as `FERRULE_ERROR_ARGUMENT`.
void require_argument(bool holds, const char* complaint);

/// Turns what `action` throws into a code and a message.
FerruleErrorCode guarded(FerruleError* error, const std::function<void()>& action) noexcept;

/// The defaults for null.
FerruleInitOptions checked_options(const FerruleInitOptions* options);

using RunFunction = std::function<std::vector<Tensor>(std::span<const Tensor> inputs, const RunContext&)>;
void run_from_c(const FerruleRun* call, int gpu, std::size_t outputs, const RunFunction& run);

}  // namespace ferrule::runtime
