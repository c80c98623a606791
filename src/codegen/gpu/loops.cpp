#include "codegen/gpu/loops.hpp"

#include <algorithm>
#include <bit>

#include "codegen/gpu/lanes.hpp"
#include "graph/graph.hpp"
#include "kernel/register_tile.hpp"

namespace ferrule::gpu {
namespace {

using lir::Instruction, lir::Kernel;

constexpr Int block_threads = 256;
// So many threads run in step on most GPUs. Results do not depend on it.
constexpr Int warp_threads = 32;
// Groups of a row that one thread holds. More would cost occupancy.
constexpr Int max_held_groups = 4;
// With more long rows than this, two smaller blocks share an SM, and one reads while the other combines.
constexpr Int few_rows = 128;
// With more, a warp for each fills the GPU.
constexpr Int many_rows = 2048;
constexpr Int columns_abreast = 4;
constexpr double enough_blocks = 96;
constexpr Int long_column = 2048;
// Four warps for each SM.
constexpr double enough_threads = 16 << 10;
// They fill a GPU however long each takes.
constexpr double plenty_of_threads = 128 << 10;
// The sums of a register tile, and the row of a window that they share, then take about 100 registers.
constexpr int max_tile_lanes = 4;
constexpr double max_tile_results = 8;
constexpr double least_crossing_extent = 16;
constexpr std::size_t max_crossing_bytes_per_element = 8;
// Some segments are far longer than the usual one.
constexpr Int least_segment_threads = 4;
constexpr Int short_segment = 16;

Int power_above(Int count) { return static_cast<Int>(std::bit_ceil(static_cast<std::uint64_t>(count))); }

double threads_of(const Kernel& kernel, int lanes) {
  return sym::estimate(sym::product(kernel.outer_extents())) / lanes;
}

/// Of a kernel that sums segments. Otherwise 0.
Int usual_terms_of(const Kernel& kernel) {
  Int most = 0;
  for (const Instruction& each : kernel.body) {
    if (each.kind == Instruction::Kind::reduce) most = std::max(most, each.number.integer);
  }
  return most;
}

/// Lanes along an outer axis are worth having only if they are loaded as one.
bool loads_packs(const Kernel& kernel, int axis, int lanes) {
  const lir::Vectorized body = lir::vectorize(kernel, axis, lanes);
  return std::ranges::none_of(loads_of(body.kernel.body), [&](const lir::Access& load) {
    const bool is_walked = std::ranges::any_of(ir::coordinates_of(kernel.inner_extents(), kernel.outer_axes),
                                               [&](Expr along) { return load.offset.depends_on(along); });
    const auto stride = body.stride_of(load.offset);
    return is_walked && stride && stride != 0 &&
           (stride != 1 || body.first_lane(load.offset).divisor() % lanes != 0 ||
            std::ranges::any_of(load.guards, [&](Expr guard) { return body.varies_in(guard); }));
  });
}

/// The axis along which a load is contiguous, if that is not the one in the lanes.
std::optional<int> crossing_axis(const Kernel& kernel, int lane_axis, const Instruction& load) {
  if (load.kind != Instruction::Kind::load || !load.dependencies().empty() ||
      !load.access.offset.depends_on(kernel.coordinate(lane_axis))) {
    return std::nullopt;
  }
  for (int axis = 0; axis < lane_axis; ++axis) {
    if (sym::stride_along(load.access.offset, kernel.coordinate(axis)) == 1 &&
        sym::estimate(kernel.extents[axis]) >= least_crossing_extent)
      return axis;
  }
  return std::nullopt;
}

/// Lanes must share their segment, or else no walk could end early.
LoopForm segment_form_of(const Kernel& kernel) {
  if (kernel.outer_axes == 0) return {kernel, std::nullopt, 1};
  const int axis = kernel.outer_axes - 1;
  const int lanes = lanes_for(kernel, axis);
  const bool ends_early = !bounds_of(lir::vectorize(kernel, axis, lanes), lir::phases_of(kernel).reductions[0]).empty();
  return {kernel, axis, ends_early ? lanes : 1};
}

}  // namespace

LoopForm loop_form_of(const Kernel& kernel) {
  const std::optional<int> axis = lir::vector_axis_of(kernel);
  int lanes = lanes_for(kernel, axis);
  if (!kernel.is<lir::Row>() || !axis) return {kernel, axis, lanes};

  if (usual_terms_of(kernel) > 0) return segment_form_of(kernel);
  if (*axis < kernel.outer_axes && !loads_packs(kernel, *axis, lanes)) lanes = 1;
  // Long sums down few columns get more blocks from fewer lanes.
  while (*axis < kernel.outer_axes && lanes > 2 && threads_of(kernel, lanes) < columns_abreast * enough_blocks &&
         sym::product(kernel.inner_extents()).range().low >= long_column)
    lanes /= 2;
  // A tile takes the place of threads, so it is only as large as leaves enough of them.
  const int tile_lanes = std::min(lanes, max_tile_lanes);
  const double threads =
      *axis < kernel.outer_axes ? threads_of(kernel, tile_lanes) : warp_threads * threads_of(kernel, 1);
  const auto most = static_cast<Int>(std::min(threads / enough_threads, max_tile_results));
  if (const auto tiled = with_register_tile(kernel, *axis, most)) return {*tiled, axis, tile_lanes};
  return {kernel, axis, lanes};
}

bool shares_rows(const LoopForm& form) {
  const auto& [kernel, axis, lanes] = form;
  if (!kernel.is<lir::Row>() || kernel.is_atomic()) return false;
  if (axis >= kernel.outer_axes) return true;
  // Threads that share a short segment would each wait as long for its chain of loads.
  if (const Int usual = usual_terms_of(kernel); usual > 0)
    return usual > short_segment || threads_of(kernel, lanes) < plenty_of_threads;
  if (static_cast<double>(sym::product(kernel.outer_extents()).range().low) >= plenty_of_threads * lanes) return false;
  const Int most_alone = threads_of(kernel, lanes) >= enough_threads ? 8 * max_unrolled_taps : max_unrolled_taps / 2;
  return sym::product(kernel.inner_extents()).range().high > most_alone;
}

RowSharing row_sharing_of(const LoopForm& form, const Exprs& outer, const Exprs& inner, Int most_block_threads) {
  const bool lanes_are_inner = form.axis >= form.kernel.outer_axes;
  const auto groups = sym::product(inner).constant();
  const Int abreast =
      form.axis && !lanes_are_inner && sym::estimate(outer.back()) >= columns_abreast ? columns_abreast : 1;
  const Int most_threads = most_block_threads / abreast;
  const bool is_held =
      groups && *groups > 0 && *groups <= most_threads * max_held_groups && usual_terms_of(form.kernel) == 0;
  Int threads = std::min(block_threads / 2, most_threads);
  if (is_held) {
    threads = std::max(power_above((*groups + max_held_groups - 1) / max_held_groups),
                       std::min(power_above(*groups), lanes_are_inner ? warp_threads : warp_threads / columns_abreast));
  } else if (const Int usual = usual_terms_of(form.kernel)) {
    threads = std::clamp(power_above(usual / 4 + 1), least_segment_threads, std::min(threads, most_threads));
  } else if (groups) {
    threads = most_threads / (sym::product(outer).range().high > few_rows ? 2 : 1);
  }
  const Int small_rows_per_block = (threads < warp_threads ? block_threads : block_threads / 2) / threads;
  return {threads, abreast, threads * abreast > warp_threads ? abreast : small_rows_per_block, is_held,
          lanes_are_inner};
}

Crossing crossing_of(const LoopForm& form) {
  const auto& [kernel, lane_axis, lanes] = form;
  if (!kernel.is<lir::Elementwise>() || !lane_axis || sym::estimate(kernel.extents[*lane_axis]) < least_crossing_extent)
    return {};
  Crossing crossing;
  std::size_t bytes = 0;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const auto axis = crossing_axis(kernel, *lane_axis, kernel.body[id]);
    if (!axis || (!crossing.loads.empty() && axis != crossing.axis)) continue;
    crossing.axis = *axis;
    bytes += std::max<std::size_t>(size_of(kernel.body[id].dtype), 4);
    if (bytes <= max_crossing_bytes_per_element) crossing.loads.push_back(id);
  }
  return crossing;
}

Int threads_for_scan(Expr groups, Expr rows, Int most_block_threads) {
  Int most = rows.range().high <= few_rows ? most_block_threads : block_threads;
  if (rows.range().low >= many_rows) most = warp_threads;
  const Int longest = groups.range().high;
  const Int wanted = longest <= warp_threads ? longest : std::max(longest / scanned_chunks, warp_threads);
  return power_above(std::clamp<Int>(wanted, 1, most));
}

std::vector<int> bounds_of(const lir::Vectorized& body, const std::vector<int>& reductions) {
  std::vector<int> bounds;
  for (const int id : reductions) {
    const std::optional<int> bound = bound_of(body.kernel, body.kernel.body[id]);
    if (!bound || body.varies[*bound]) return {};
    bounds.push_back(*bound);
  }
  return bounds;
}

}  // namespace ferrule::gpu
