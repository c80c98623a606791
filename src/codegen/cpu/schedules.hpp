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
};

Schedule schedule_loops(const lir::Kernel& kernel, const Target& target);
/// These three take kernels with one store, and give nothing unless the kernel is of that form.
std::optional<Schedule> schedule_transposing(const lir::Kernel& kernel, const Target& target);
std::optional<Schedule> schedule_interleaved(const lir::Kernel& kernel, const Target& target);
std::optional<Schedule> schedule_window(const lir::Kernel& kernel, const Target& target);
/// For reductions and scans whose lanes run along the last outer axis. Nothing unless their terms lie far apart.
std::optional<Schedule> schedule_strips(const lir::Kernel& kernel, const Target& target);
/// For a scatter that combines its updates with what is there.
Schedule schedule_combining(const lir::Kernel& kernel, const Target& target);
Schedule schedule_unpacked(const lir::Kernel& kernel, const Target& target);
Schedule schedule_winograd(const lir::Kernel& kernel, const Target& target);
Schedule schedule_contract(const lir::Kernel& kernel, const Target& target);
Schedule schedule_outer_products(const lir::Kernel& kernel, const Target& target);
Schedule schedule_blocks(const lir::Kernel& kernel, const Target& target);
Schedule schedule_attention(const lir::Kernel& kernel, const Target& target);
/// Up to so many queries, attention streams its keys and values.
inline Int few_queries_for(int lanes) { return std::max(lanes / 2, 4); }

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

/// `count` positions along an axis, from `first` on.
struct Run {
  Operand first;
  Operand count;
};

/// The rows of one of `Product::expert_tiles`. There may be none.
Run expert_rows(Function& f, BodyEmitter emitter, const lir::Product& product, const Operand& tile, Int height);

/// The finished sums of some rows and one panel, row-major in memory.
struct Sums {
  Operand start;
  Operand first_row;
  Operand rows;
  Operand panel;
  int width;
};
/// Runs a product's epilogue on them. `in_batch` has its columns in `group`, and `vector` is the type of a group's
/// sums.
void finish_tile(Function& f, const lir::Kernel& kernel, const BodyEmitter& in_batch, Expr group, Type vector,
                 const Sums& sums);
/// Whether a product's result is contiguous along its rows, as a convolution's is when it leaves the model.
bool is_stored_by_columns(const lir::Kernel& kernel, const Target& target);
/// The epilogue of such a product, which turns squares of sums over in registers. It reads whole squares.
void finish_by_columns(Function& f, const lir::Kernel& kernel, const Operand& batch, Type vector, const Sums& sums);
/// A kernel over the same axes whose body only loads an operand.
lir::Kernel loading(const lir::Kernel& kernel, const lir::Access& operand, DType dtype);
/// For a square of vectors.
Operands transposed(Function& f, Operands rows);

/// The position of each task along `extents`, in row-major order.
Operands split_task(Function& f, BodyEmitter& emitter, Operand task, const Exprs& extents);

}  // namespace ferrule::cpu
