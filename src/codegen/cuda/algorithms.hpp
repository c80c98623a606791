// The schedules of `ops/algorithms.hpp`.
#pragma once

#include "codegen/cuda/schedules.hpp"
#include "passes/traits.hpp"

namespace ferrule::cuda {

/// Half a tile stays free for new words. Each SM has room for four blocks of a selection. A transform in f64 takes 70
/// kB of shared memory.
constexpr passes::RowLimits row_limits{.most_kept = ir::sort_tile / 2,
                                       .wanted_pieces = 512,
                                       .least_piece = ir::sort_tile,
                                       .fft_points = 4096,
                                       .most_fft_points = 4096,
                                       .least_fft_rows = 0};

Schedule schedule_algorithm(const lir::Kernel& kernel);

}  // namespace ferrule::cuda
