// How each kind of kernel is spread over workgroups.
#pragma once

#include "codegen/vulkan/body.hpp"
#include "passes/traits.hpp"

namespace ferrule::vulkan {

using Schedules = std::vector<Schedule>;

Schedule schedule_loops(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_scan(const lir::Kernel& kernel, const Settings& settings);

/// Several, since the best depends on sizes that are known only at bind.
Schedules schedule_product(const lir::Kernel& kernel, const Settings& settings);
bool suits_matvec(const lir::Kernel& product);
/// Whether it has so few rows that no other schedule is worth having.
bool is_only_matvec(const lir::Kernel& product);
Schedule schedule_matvec(const lir::Kernel& kernel, const Settings& settings);

/// A thread holds part of a result's row in registers.
constexpr Int max_head_width = 256;
Schedules schedule_attention(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_few_queries(const lir::Kernel& kernel, const Settings& settings);

/// Half of a selection's tile stays free for new words. A transform of twice `fft_points` in f64 fills shared memory.
constexpr passes::RowLimits row_limits{.most_kept = 1024,
                                       .wanted_pieces = 512,
                                       .least_piece = ir::sort_tile,
                                       .fft_points = 1024,
                                       .most_fft_points = 2048,
                                       .least_fft_rows = 0};
Schedule schedule_sort_runs(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_merge_runs(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_pack_flags(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_flag_offsets(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_suppress(const lir::Kernel& kernel, const Settings& settings);
Schedule schedule_fft(const lir::Kernel& kernel, const Settings& settings);

// For the estimates that choose among schedules. They are round figures for one core of a recent GPU, and not fitted.
constexpr Int memory_latency_cycles = 600;
constexpr Int loaded_bytes_per_cycle = 32;

}  // namespace ferrule::vulkan
