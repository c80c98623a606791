// Running sums, products and extrema, with whatever follows them elementwise.
//
// Where a row is contiguous, part of a warp or a block shares it, and carries its total from one chunk to the next.
// Otherwise a thread has a row to itself, beside its neighbour's. Either way, several chunks are loaded before the
// first is stored, since a store might overwrite them for all that the compiler knows.
#include <algorithm>
#include <numeric>

#include "codegen/cuda/printer.hpp"
#include "codegen/cuda/schedules.hpp"
#include "codegen/gpu/loops.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction;
using lir::Kernel;

constexpr Int block_threads = 256;
constexpr Int max_row_threads = 1024;
constexpr Int lone_chunks = 16;

}  // namespace

Schedule schedule_scan(const Kernel& kernel) {
  const int id = kernel.find(Instruction::Kind::scan);
  const Instruction& scan = kernel.body[id];
  const bool is_shared = lir::vector_axis_of(kernel) >= kernel.outer_axes;
  const auto axis = is_shared ? std::optional(kernel.axes() - 1) : std::nullopt;
  const int lanes = lanes_for(kernel, axis);
  const lir::Vectorized body = lir::vectorize(kernel, axis, lanes);
  const Exprs outer = ir::part(kernel.extents, 0, kernel.outer_axes);
  const Exprs inner = ir::part(body.kernel.extents, kernel.outer_axes, kernel.axes());
  const Expr rows = sym::product(outer);
  const Expr groups = sym::product(inner);
  const Int threads = is_shared ? gpu::threads_for_scan(groups, rows, max_row_threads) : 1;
  const Int rows_per_block = threads > 32 ? 1 : (is_shared ? block_threads : 64) / threads;
  const Int most_chunks = cost_of(kernel.body) > 64 || is_shared ? gpu::scanned_chunks : lone_chunks;
  const Int chunks = std::clamp<Int>(sym::ceil_div(groups, threads).range().high, 1, most_chunks);
  const DType carried = is_long_sum(scan, sym::product(kernel.inner_extents())) ? DType::f64 : scan.dtype;
  const std::string nothing = literal(identity_of(scan.op, scan.dtype), scan.dtype);

  Code code;
  code.add("#include \"scan.cuh\"");
  open_problem(code, kernel, lanes);
  code.add("DEVICE void run() const {");
  code.add("wait_for_previous_kernel();");
  BodyPrinter sizes(code, body, lanes);
  code.line("const i64 row = blockIdx.x * i64({}) + threadIdx.x / {}, rows = {}, groups = {};", rows_per_block, threads,
            sizes.index(rows), sizes.index(groups));
  // Spare threads repeat the last row and the last group, since they must take part in the shuffles.
  const BodyPrinter row = sizes.at_offset("min(row, rows - 1)", outer, 0);
  code.line("{} carry = {};", register_type(carried), nothing);
  code.line("const auto combine = [](auto a, auto b) {{ return {}; }};",
            operation(scan.op, scan.dtype, scan.dtype, {"a", "b"}));
  code.line("for (i64 first = 0; first < groups; first += {}) {{", threads * chunks);
  std::vector<BodyPrinter> held;
  for (Int i = 0; i < chunks; ++i) {
    code.line("const i64 at{} = first + threadIdx.x % {} + {};", i, threads, i * threads);
    BodyPrinter& group =
        held.emplace_back(row.at_offset(fmt::format("min(at{}, groups - 1)", i), inner, kernel.outer_axes));
    code.line("{} running{}[{}];", register_type(scan.dtype), i, lanes);
    group.each_lane(fmt::format("running{}[lane] = {};", i, group.value(scan.operands.front())));
  }
  std::vector<int> stores(kernel.stores.size());
  std::iota(stores.begin(), stores.end(), 0);
  for (Int i = 0; i < chunks; ++i) {
    code.line("scan_chunk<{}>(running{}, carry, combine);", threads, i);
    code.line("if (row < rows && at{} < groups) {{", i);
    held[i].set(id, fmt::format("running{}[{}]", i, lanes == 1 ? "0" : "lane"));
    held[i].store_all(stores);
    code.add("}");
  }
  code.add("}");
  code.add("}");
  close_problem(code, kernel, static_cast<int>(threads * rows_per_block), 1, "problem.run();");
  return {code.text(), sym::ceil_div(rows, rows_per_block), static_cast<int>(threads * rows_per_block)};
}

}  // namespace ferrule::cuda
