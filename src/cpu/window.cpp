// Reductions over a sliding window with channels in the lanes: depthwise convolution and pooling.
//
// Several neighbouring pixels are computed at once. Their windows overlap and their weights are the same, so most loads
// serve several of them, and their sums are independent, so no multiplier waits.
#include <algorithm>

#include "cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel;

// A row of taps is unrolled, and its weights are held in registers.
constexpr Int max_row_taps = 9;
constexpr std::size_t max_body_size = 48;

/// The sums must leave registers for the weights. A count that divides the row wastes nothing.
Int pixels_at_once(Int row) {
  for (const Int count : {7, 8, 6, 5, 4}) {
    if (row % count == 0) return count;
  }
  return std::min<Int>(row, 6);
}

}  // namespace

std::optional<Schedule> schedule_window(const Kernel& kernel, const Target& target) {
  const int channel_axis = kernel.outer_axes - 1;
  const int pixel_axis = channel_axis - 1;
  const int tap_axis = kernel.axes() - 1;
  if (kernel.kind != Kernel::Kind::row || pixel_axis < 0 || tap_axis == channel_axis ||
      kernel.body.size() > max_body_size)
    return {};
  const lir::Phases phases = lir::phases_of(kernel);
  const Int taps = kernel.extents[tap_axis].constant().value_or(0);
  const Expr row = kernel.extents[pixel_axis];
  if (lir::vector_axis_of(kernel) != channel_axis || phases.stores_inner || phases.reductions.size() != 1 ||
      phases.reductions[0].size() != 1 || taps < 2 || taps > max_row_taps || row.constant().value_or(0) < 2 ||
      kernel.has(lir::Instruction::Kind::check)) {
    return std::nullopt;
  }
  const int reduction = phases.reductions[0][0];
  const Int pixels = pixels_at_once(*row.constant());
  const int lanes = target.lanes;
  const lir::Vectorized body = lir::vectorize(kernel, channel_axis, lanes);

  // With the pixel and the tap as numbers in each expression, equal loads look equal to LLVM, which keeps one.
  const Expr first_pixel = sym::coordinate(pixel_axis, row - pixels + 1);
  std::vector<std::pair<Int, lir::Vectorized>> terms;
  for (Int diagonal = 0; diagonal < pixels + taps - 1; ++diagonal) {
    for (Int pixel = std::max<Int>(diagonal - taps + 1, 0); pixel <= std::min(diagonal, pixels - 1); ++pixel) {
      lir::Vectorized& term = terms.emplace_back(pixel, body).second;
      term.kernel = substituted(body.kernel, sym::replacing(kernel.coordinate(pixel_axis), first_pixel + pixel));
      term.kernel = substituted(term.kernel, sym::replacing(kernel.coordinate(tap_axis), diagonal - pixel));
    }
  }

  Function f(target);
  Exprs task_extents = ir::part(kernel.extents, 0, channel_axis);
  task_extents.back() = sym::ceil_div(row, pixels);
  const Exprs tap_rows = ir::part(kernel.extents, kernel.outer_axes, tap_axis);
  f.loop(f.begin, f.end, 1, [&](const Operand& task) {
    BodyEmitter sizes(f, body, lanes);
    const Operands position = split_task(f, sizes, task, task_extents);
    // The last run of a row overlaps the one before it.
    const Operand first = f.min(f.mul(position.back(), pixels), *row.constant() - pixels);
    const BodyEmitter at_run =
        sizes.with(ir::part(ir::coordinates_of(kernel.extents), 0, pixel_axis), position).with(first_pixel, first);
    const auto compute = [&](BodyEmitter& group, const Operand&) {
      const lir::Instruction& combine = kernel.body[reduction];
      std::vector<Variable> totals;
      for (Int i = 0; i < pixels; ++i)
        totals.push_back(f.variable(f.splat(constant(identity_of(combine.op, combine.dtype), combine.dtype), lanes)));
      f.loop(0, group.index(sym::product(tap_rows)), 1, [&](const Operand& number) {
        BodyEmitter inside = group;
        const Operands tap_row = split_task(f, inside, number, tap_rows);
        for (const auto& [pixel, term] : terms) {
          BodyEmitter emitter = inside.with(ir::coordinates_of(tap_rows, kernel.outer_axes), tap_row).for_body(term);
          f.set(totals[pixel], emitter.accumulate(reduction, f.get(totals[pixel])));
        }
      });
      // Every result is computed before the first is stored, so that what they share is loaded once.
      std::vector<BodyEmitter> finished;
      for (Int i = 0; i < pixels; ++i) {
        BodyEmitter& pixel = finished.emplace_back(group.with(kernel.coordinate(pixel_axis), f.add(first, i)));
        pixel.set(reduction, f.get(totals[i]));
        pixel.value(kernel.store.value);
      }
      // The overlap is stored only once, since the result may overwrite an operand.
      for (Int i = 0; i < pixels; ++i) {
        const auto store = [&] { finished[i].store(); };
        *row.constant() % pixels == 0 ? store()
                                      : f.when(f.less(f.mul(position.back(), pixels), f.add(first, i + 1)), store);
      }
    };
    for_each_group(f, at_run, body.group, kernel.extents[channel_axis], lanes, 0,
                   sizes.index(body.kernel.extents[channel_axis]), compute);
  });
  return Schedule{.llvm_ir = f.text(),
                  .tasks = sym::product(task_extents),
                  .cycles_per_task = body.kernel.extents[channel_axis] * sym::product(tap_rows) * (2 * taps * pixels)};
}

}  // namespace ferrule::cpu
