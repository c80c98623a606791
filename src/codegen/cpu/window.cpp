// Reductions over a sliding window with channels in the lanes: depthwise convolution and pooling.
//
// Several neighbouring pixels are computed at once. Their windows overlap and their weights are the same, so most loads
// serve several of them, and their sums are independent, so no multiplier waits.
#include <algorithm>

#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel;

// A row of taps is unrolled, and its weights are held in registers.
constexpr Int max_row_taps = 9;
constexpr std::size_t max_body_size = 48;

/// The sums must leave registers for the weights. A count that divides the row wastes nothing.
Int pixels_at_once(Expr row) {
  if (!row.constant()) return std::min<Int>(row.range().high, 7);
  for (const Int count : {7, 8, 6, 5, 4}) {
    if (*row.constant() % count == 0) return count;
  }
  return std::min<Int>(*row.constant(), 6);
}

class WindowSchedule {
 public:
  WindowSchedule(const Kernel& kernel, int reduction, const Target& target)
      : kernel_(kernel),
        reduction_(reduction),
        channel_axis_(kernel.outer_axes - 1),
        pixel_axis_(channel_axis_ - 1),
        row_(kernel.extents[pixel_axis_]),
        taps_(*kernel.extents.back().constant()),
        tap_rows_(ir::part(kernel.extents, kernel.outer_axes, kernel.axes() - 1)),
        body_(lir::vectorize(kernel, channel_axis_, target.lanes)),
        f_(target) {}

  Schedule build() {
    const Int pixels = pixels_at_once(row_);
    Exprs task_extents = ir::part(kernel_.extents, 0, channel_axis_);
    task_extents.back() = sym::ceil_div(row_, pixels);
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, body_, f_.target.lanes);
      const Operands position = split_task(f_, sizes, task, task_extents);
      const Operand row = sizes.index(row_);
      const BodyEmitter at_row = sizes.with(ir::part(ir::coordinates_of(kernel_.extents), 0, pixel_axis_), position);
      const auto whole_run = [&] {
        // The last run of a row overlaps the one before it.
        const Operand first_new = f_.mul(position.back(), pixels);
        compute_run(at_row, pixels, f_.min(first_new, f_.sub(row, pixels)), first_new);
      };
      if (row_.range().low >= pixels) return whole_run();
      f_.when(f_.less(pixels - 1, row), whole_run,
              [&] { f_.loop(0, row, 1, [&](const Operand& pixel) { compute_run(at_row, 1, pixel, pixel); }); });
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = body_.kernel.extents[channel_axis_] * sym::product(tap_rows_) * (2 * taps_ * pixels)};
  }

 private:
  /// The body for each pixel and each tap of a row. With those as numbers in every expression, equal loads look equal
  /// to LLVM, which keeps one.
  std::vector<std::pair<Int, lir::Vectorized>> terms_of(Expr first_pixel, Int pixels) const {
    std::vector<std::pair<Int, lir::Vectorized>> terms;
    for (Int diagonal = 0; diagonal < pixels + taps_ - 1; ++diagonal) {
      for (Int pixel = std::max<Int>(diagonal - taps_ + 1, 0); pixel <= std::min(diagonal, pixels - 1); ++pixel) {
        Kernel& term = terms.emplace_back(pixel, body_).second.kernel;
        term = substituted(term, sym::replacing(kernel_.coordinate(pixel_axis_), first_pixel + pixel));
        term = substituted(term, sym::replacing(kernel_.coordinate(kernel_.axes() - 1), diagonal - pixel));
      }
    }
    return terms;
  }

  /// Every channel of so many pixels from `first` on. Those before `first_new` belong to another task.
  void compute_run(const BodyEmitter& at_row, Int pixels, const Operand& first, const Operand& first_new) {
    const int lanes = f_.target.lanes;
    const Expr first_pixel = sym::coordinate(pixel_axis_, row_ - pixels + 1);
    const auto terms = terms_of(first_pixel, pixels);
    const auto compute = [&](BodyEmitter& group, const Operand&) {
      const lir::Instruction& combine = kernel_.body[reduction_];
      std::vector<Variable> totals;
      for (Int i = 0; i < pixels; ++i)
        totals.push_back(f_.variable(f_.splat(constant(identity_of(combine.op, combine.dtype), combine.dtype), lanes)));
      f_.loop(0, group.index(sym::product(tap_rows_)), 1, [&](const Operand& number) {
        BodyEmitter inside = group;
        const Operands tap_row = split_task(f_, inside, number, tap_rows_);
        for (const auto& [pixel, term] : terms) {
          BodyEmitter emitter = inside.with(ir::coordinates_of(tap_rows_, kernel_.outer_axes), tap_row).for_body(term);
          f_.set(totals[pixel], emitter.accumulate(reduction_, f_.get(totals[pixel])));
        }
      });
      // Every result is computed before the first is stored, so that what they share is loaded once.
      std::vector<BodyEmitter> finished;
      for (Int i = 0; i < pixels; ++i) {
        BodyEmitter& pixel = finished.emplace_back(group.with(kernel_.coordinate(pixel_axis_), f_.add(first, i)));
        pixel.set(reduction_, f_.get(totals[i]));
        pixel.value(kernel_.only_store().value);
      }
      // The overlap is stored only once, since the result may overwrite an operand.
      for (Int i = 0; i < pixels; ++i) {
        const auto store = [&] { finished[i].store(); };
        if (sym::mod(row_, pixels) == 0) {
          store();
        } else {
          f_.when(f_.less(first_new, f_.add(first, i + 1)), store);
        }
      }
    };
    BodyEmitter at_run = at_row.with(first_pixel, first);
    const Operand groups = at_run.index(body_.kernel.extents[channel_axis_]);
    for_each_group(f_, at_run, body_.group, kernel_.extents[channel_axis_], lanes, 0, groups, compute);
  }

  const Kernel& kernel_;
  const int reduction_;
  const int channel_axis_;
  const int pixel_axis_;
  const Expr row_;
  const Int taps_;  ///< In one row of the window.
  const Exprs tap_rows_;
  const lir::Vectorized body_;
  Function f_;
};

}  // namespace

std::optional<Schedule> schedule_window(const Kernel& kernel, const Target& target) {
  const int channel_axis = kernel.outer_axes - 1;
  if (!kernel.is<lir::Row>() || channel_axis < 1 || kernel.axes() == kernel.outer_axes ||
      kernel.body.size() > max_body_size)
    return {};
  const lir::Phases phases = lir::phases_of(kernel);
  const Int taps = kernel.extents.back().constant().value_or(0);
  if (lir::vector_axis_of(kernel) != channel_axis || !phases.inner_stores.empty() || phases.reductions.size() != 1 ||
      phases.reductions[0].size() != 1 || taps < 2 || taps > max_row_taps ||
      pixels_at_once(kernel.extents[channel_axis - 1]) < 2 || kernel.has(lir::Instruction::Kind::check)) {
    return std::nullopt;
  }
  const auto slides_along_row = [&](const lir::Access& load) {
    const auto step = sym::stride_along(load.offset, kernel.coordinate(channel_axis - 1));
    const auto tap_step = sym::stride_along(load.offset, kernel.coordinate(kernel.axes() - 1));
    return step && tap_step && tap_step != 0 && sym::known_at_most(*step, *tap_step * taps) && step != 0;
  };
  if (std::ranges::none_of(loads_of(kernel.body), slides_along_row)) return std::nullopt;
  const int reduction = phases.reductions[0][0];
  if (is_long_sum(kernel.body[reduction], sym::product(std::span(kernel.extents).subspan(kernel.outer_axes))))
    return {};
  return WindowSchedule(kernel, reduction, target).build();
}

}  // namespace ferrule::cpu
