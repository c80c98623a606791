// How each kind of kernel loops on a CPU. A kernel is cut into tasks, and no result depends on who runs which.
#pragma once

#include "codegen/cpu/body_emitter.hpp"
#include "codegen/cpu/target.hpp"
#include "passes/traits.hpp"

namespace ferrule::cpu {

/// The expressions are over the kernel's parameters, and `KernelCode` says what they mean.
struct Schedule {
  std::string llvm_ir;
  Expr tasks;
  Expr cycles_per_task;
  Expr scratch_bytes = 0;
  Expr tasks_that_share = 1;
  bool is_serial = false;
};

Schedule schedule_loops(const lir::Kernel& kernel, const Target& target);
/// These three take kernels with one store, and give nothing unless the kernel is of that form.
std::optional<Schedule> schedule_transposing(const lir::Kernel& kernel, const Target& target);
std::optional<Schedule> schedule_interleaved(const lir::Kernel& kernel, const Target& target);
std::optional<Schedule> schedule_window(const lir::Kernel& kernel, const Target& target);
Schedule schedule_winograd(const lir::Kernel& kernel, const Target& target);
Schedule schedule_contract(const lir::Kernel& kernel, const Target& target);
Schedule schedule_outer_products(const lir::Kernel& kernel, const Target& target);
Schedule schedule_blocks(const lir::Kernel& kernel, const Target& target);
Schedule schedule_attention(const lir::Kernel& kernel, const Target& target);

/// The panels that `schedule_contract` expects its right operand in.
passes::Panel panel_for(DType lhs, Int columns, const Target& target);

BlockLayout block_layout_for(const BlockFormat& format, const Target& target);

/// A last parameter that every kernel gets, after the words for errors: how many threads share it.
inline Expr thread_count(const lir::Kernel& kernel) { return lir::parameter(kernel.scalars + 2); }

/// Calls `body` for groups `first` to `limit` of an axis of `extent` elements. A last, short group gets masked lanes.
void for_each_group(Function& f, const BodyEmitter& outside, Expr group, Expr extent, int lanes, const Operand& first,
                    const Operand& limit, const std::function<void(BodyEmitter&, const Operand& number)>& body);

/// The same for the groups in one panel of columns. `body` also gets the group's first column within the panel.
void for_each_group_in_panel(Function& f, BodyEmitter outside, Expr group, Expr columns, int lanes,
                             const Operand& panel, int width,
                             const std::function<void(BodyEmitter&, const Operand& column)>& body);

/// For a square of vectors.
Operands transposed(Function& f, Operands rows);

/// The position of each task along `extents`, in row-major order.
Operands split_task(Function& f, BodyEmitter& emitter, Operand task, const Exprs& extents);

}  // namespace ferrule::cpu
