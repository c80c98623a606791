// Running sums, products and extrema, with whatever follows them elementwise.
//
// Where a row is contiguous, some threads share it, and carry its total from one chunk to the next. Otherwise a thread
// has a row to itself, beside its neighbour's.
#include <numeric>

#include "codegen/gpu/lanes.hpp"
#include "codegen/gpu/loops.hpp"
#include "codegen/vulkan/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::vulkan {

Schedule schedule_scan(const lir::Kernel& kernel, const Settings& settings) {
  const int id = kernel.find(lir::Instruction::Kind::scan);
  const lir::Instruction& scan = kernel.body[id];
  const bool is_shared = lir::vector_axis_of(kernel) >= kernel.outer_axes;
  const auto axis = is_shared ? std::optional(kernel.axes() - 1) : std::nullopt;
  const int lanes = gpu::lanes_for(kernel, axis);
  const lir::Vectorized body = lir::vectorize(kernel, axis, lanes);
  const Exprs outer = part(kernel.extents, 0, kernel.outer_axes);
  const Exprs inner = part(body.kernel.extents, kernel.outer_axes, kernel.axes());
  const Expr rows = sym::product(outer);
  const Int threads = is_shared ? gpu::threads_for_scan(sym::product(inner), rows, max_threads) : 1;
  std::vector<int> stores(kernel.stores.size());
  std::iota(stores.begin(), stores.end(), 0);

  KernelShader shader(kernel, settings, is_shared ? max_threads : max_subgroup_size);
  const Int rows_per_workgroup = shader.threads / threads;
  Body sizes(shader, body, lanes);
  const Value groups = convert(sizes.index(sym::product(inner)), DType::i64);
  const Value number = shader.first_of_workgroup(rows_per_workgroup, rows) + shader.thread / threads;
  // Spare threads repeat the last row and the last group, since they must take part in the shuffles.
  const Body row = sizes.at_offset(min(number, sizes.index(rows - 1)), outer, 0);
  const Combine combine = combining_by(scan.op, scan.dtype);
  const Value nothing = literal(shader, identity_of(scan.op, scan.dtype), scan.dtype);
  const Variable carry(nothing);
  std::optional<Variable> lost;
  if (is_long_sum(scan, sym::product(kernel.inner_extents()))) lost.emplace(nothing);

  shader.loop(0, groups, threads, [&](const Value& first) {
    const Value at = first + shader.thread % threads;
    Body group = row.at_offset(min(at, groups - 1), inner, kernel.outer_axes);
    Values running = group.values(scan.operands.front());
    std::partial_sum(running.begin(), running.end(), running.begin(), combine);
    const Prefix prefix = scan_row(running.back(), threads, nothing, combine);
    const Value before = lost ? prefix.before + lost->get() : prefix.before;
    for (Value& each : running) each = combine(carry.get(), combine(before, each));
    carry.set(lost ? add_compensated(carry.get(), prefix.total, *lost) : combine(carry.get(), prefix.total));
    group.set(id, running);
    shader.when((number < sizes.index(rows)) & (at < groups), [&] { group.store_all(stores); });
  });
  return shader.finish({.name = "scan", .workgroups = sym::ceil_div(rows, rows_per_workgroup)});
}

}  // namespace ferrule::vulkan
