// Describes a product of a few rows to its skeleton, and shares its weights out among the warps.
#include <algorithm>
#include <cstring>

#include "base/memory.hpp"
#include "codegen/cuda/schedules.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// Beyond this, the tensor cores win.
constexpr Int max_rows = 4;
constexpr int block_warps = 16;
constexpr int panel_width = 8;
constexpr Int max_stages = 8;
constexpr Int float_stage_bytes = 1024;
// Of 8-bit codes with f32 scales and mins.
constexpr Int largest_stage_bytes = 2560;
// What the skeleton declares, and the driver takes.
constexpr Int other_shared_bytes = 4096;
// Two kernels, and a small one between them, share an SM.
constexpr Int wanted_shared_bytes = 112 << 10;

// Blocks land wherever there is room, so some SMs get two of one kernel, and are the last to finish. From here on that
// costs more than it gains to leave room for the next kernel, and a kernel takes both places of every SM.
constexpr Int many_weight_bytes = 30 << 20;
// For each warp of an SM's first block. More would take bandwidth from the kernel before.
constexpr Int prefetched_bytes = 4 << 10;

/// Of a block. Rows that each have their own expert have their own blocks too.
Int rows_together(const Kernel& kernel) {
  return kernel.as<Product>().has_experts ? 1 : kernel.extents[row_axis].constant().value_or(0);
}

/// Where the weights start, if they are a plain matrix from there on.
std::optional<Expr> start_of_weights(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  if (product.blocks) return product.rhs.offset;
  const Expr column = kernel.coordinate(column_axis);
  const Expr term = kernel.coordinate(depth_axis);
  const Expr start = product.rhs.offset - column * kernel.extents[depth_axis] - term;
  const bool is_plain = start == 0 || (product.has_experts && !start.depends_on(column) && !start.depends_on(term));
  return is_plain ? std::optional(start) : std::nullopt;
}

}  // namespace

BlockLayout block_layout_for(const BlockFormat& format) { return {format, panel_width, true}; }

bool suits_matvec(const Kernel& kernel, const Target& target) {
  if (kernel.axes() != depth_axis + 1 || kernel.extents[batch_axis] != 1) return false;
  const auto& product = kernel.as<Product>();
  if (product.runs || kernel.extents[row_axis].constant().value_or(0) == 0) return false;
  const Int rows = rows_together(kernel);
  const Int depth = kernel.extents[depth_axis].constant().value_or(0);
  const Int least_shared_bytes = rows * depth * 4 + block_warps * largest_stage_bytes + other_shared_bytes;
  if (rows > max_rows || depth < 1 || depth % 8 != 0 || least_shared_bytes > target.shared_bytes()) return false;
  if (product.blocks) return true;
  const DType weights = kernel.buffers[product.rhs.buffer];
  return is_float(weights) && weights != DType::f64 && kernel.constant_bytes[product.rhs.buffer] > 0 &&
         kernel.extents[column_axis].constant() && product.lhs.guards.empty() && start_of_weights(kernel);
}

void print_format(Code& code, const BlockLayout& layout) {
  const BlockFormat& format = layout.format;
  code.add("struct Format {");
  code.line("using Scale = {};", memory_type(format.scale_type));
  code.line("static constexpr int size = {}, group = {}, low_bits = {}, high_bits = {}, zero = {};", format.size,
            format.group, format.low_bits(), format.high_bits(), format.zero);
  code.line("static constexpr bool has_min = {}, has_table = {};", format.has_min, format.table != nullptr);
  code.line("static constexpr bool has_float_codes = {}, has_float_sub_scales = {}, has_wide_scale = {};",
            format.has_float_codes, format.has_float_sub_scales, format.scale_type != DType::f16);
  code.line("static constexpr int width = {}, slab_bytes = {}, high_plane = {}, record_bytes = {};", layout.width,
            layout.slab_bytes(), layout.high_plane(), layout.record_bytes());
  code.line("static constexpr int sub_scales = {}, sub_mins = {}, scales = {}, mins = {};", layout.sub_scales(),
            layout.sub_mins(), layout.scales(), layout.mins());
  if (format.table) {
    std::array<std::uint32_t, 4> words{};
    std::memcpy(words.data(), format.table, sizeof words);
    code.line("static DEVICE u32 table(int word) {{ return Pack<u32, 4>{{{{{}u}}}}.at[word]; }}",
              fmt::join(words, "u, "));
  }
  code.add("};");
}

Schedule schedule_matvec(const Kernel& kernel, const Target& target) {
  const auto& product = kernel.as<Product>();
  const Int rows = rows_together(kernel);
  const Int teams = *kernel.extents[row_axis].constant() / rows;
  const bool rounds = product.rounds_rows && !product.blocks->format.has_float_codes;
  const Int columns = *kernel.extents[column_axis].constant();
  const Int depth = *kernel.extents[depth_axis].constant();
  const DType element = product.element;
  const Int weight_bytes = product.has_experts ? 0 : kernel.constant_bytes[product.rhs.buffer];
  const Int blocks_per_sm = rows == 1 && weight_bytes >= many_weight_bytes ? 2 : 1;
  const Int warps = target.usual_sms() * blocks_per_sm / teams * block_warps;
  const Int units = product.blocks ? ceil_div<Int>(columns, panel_width) : columns;
  const Int share = ceil_div<Int>(units, warps);
  Int ways = 1;
  while (product.blocks && ways < block_warps && units * ways * 2 <= warps && ways * 2 * max_block_size <= depth)
    ways *= 2;
  const Int row_bytes = rows * (rounds ? depth * 3 / 2 : depth * static_cast<Int>(size_of(element)));
  const Int stage_bytes = product.blocks ? product.blocks->panel_bytes(max_block_size) : float_stage_bytes;
  const Int steps = share * (product.blocks ? ceil_div<Int>(depth, max_block_size * ways)
                                            : ceil_div<Int>(depth * static_cast<Int>(size_of(element)), stage_bytes));
  const Int room =
      std::min<Int>(std::max(wanted_shared_bytes, 3 * row_bytes), target.shared_bytes() - other_shared_bytes) -
      row_bytes;
  const Int stages = std::clamp<Int>(room / (block_warps * stage_bytes), 1, std::min(steps, max_stages));

  Code code;
  code.add("#include \"matvec.cuh\"");
  open_problem(code, kernel, 1);
  code.line("using Element = {};", memory_type(element));
  code.line("static constexpr int rows = {}, columns = {}, depth = {}, share = {}, ways = {};", rows, columns, depth,
            share, ways);
  code.line("static constexpr int stages = {}, is_short = {};", stages, stages == steps);
  code.line("static constexpr int prefetched_bytes = {};", prefetched_bytes / blocks_per_sm);
  code.line("static constexpr bool rounds = {}, has_experts = {};", rounds, product.has_experts);
  code.line("static DEVICE int first_row() {{ return blockIdx.x % {}; }}", teams);
  code.line("static DEVICE int block() {{ return blockIdx.x / {}; }}", teams);
  if (product.blocks) print_format(code, *product.blocks);
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  code.add("DEVICE auto weights() const {");
  if (product.has_experts) code.add("wait_for_previous_kernel(is_short);");
  BodyPrinter printer = BodyPrinter(code, body, 1).with(kernel.coordinate(row_axis), "first_row()", true);
  code.line("return b{} + {};", product.rhs.buffer, printer.index(start_of_weights(kernel).value()));
  code.add("}");
  print_rhs_scale(code, kernel);
  print_prologue(code, kernel, rows, block_warps * 32);
  print_epilogue(code, kernel, 1);
  close_problem(code, kernel, block_warps * 32, rows == 1 ? 2 : 1,
                product.blocks ? "block_matvec(problem);" : "matvec(problem);");
  return {code.text(), teams * ceil_div<Int>(ceil_div<Int>(units, share) * ways, block_warps), block_warps * 32,
          static_cast<int>(block_warps * stages * stage_bytes + row_bytes)};
}

}  // namespace ferrule::cuda
