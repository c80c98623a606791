// Describes a product of a few rows to its skeleton, and shares its weights out among the warps.
#include <algorithm>
#include <cstring>

#include "codegen/cuda/schedules.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel;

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
// Two kernels, and a small one between them, share a core.
constexpr Int wanted_shared_bytes = 112 << 10;

Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

}  // namespace

BlockLayout block_layout_for(const BlockFormat& format) { return {format, panel_width, true}; }

bool suits_matvec(Expr rows, Expr depth, const Target& target) {
  const Int count = rows.constant().value_or(0);
  const Int length = depth.constant().value_or(0);
  return count >= 1 && count <= max_rows && length > 0 && length % 8 == 0 &&
         count * length * 4 + block_warps * largest_stage_bytes + other_shared_bytes <= target.shared_bytes();
}

bool suits_matvec(const Kernel& kernel, const Target& target) {
  if (kernel.axes() != 4 || kernel.extents[0] != 1 || !suits_matvec(kernel.extents[1], kernel.extents[3], target))
    return false;
  if (kernel.blocks || kernel.streams.size() > 2) return true;
  const lir::Access& weights = kernel.streams[1];
  return is_float(kernel.buffers[weights.buffer]) && !is_storage_only(kernel.buffers[weights.buffer]) &&
         kernel.constant_bytes[weights.buffer] > 0 && kernel.extents[2].constant() &&
         kernel.streams[0].guards.empty() &&
         weights.offset == kernel.coordinate(2) * kernel.extents[3] + kernel.coordinate(3);
}

void print_format(Code& code, const BlockLayout& layout) {
  const BlockFormat& format = layout.format;
  code.add("struct Format {");
  code.line("using Scale = {};", memory_type(format.scale_type));
  code.line("static constexpr int size = {}, group = {}, low_bits = {}, high_bits = {}, zero = {};", format.size,
            format.group, format.low_bits(), format.high_bits(), format.zero);
  code.line("static constexpr bool has_min = {}, has_table = {};", format.has_min, format.table != nullptr);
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
  const Int rows = *kernel.extents[1].constant();
  const Int columns = *kernel.extents[2].constant();
  const Int depth = *kernel.extents[3].constant();
  const DType element = kernel.buffers[kernel.streams[0].buffer];
  const Int warps = Int{target.usual_cores()} * block_warps;
  const Int units = kernel.blocks ? ceil_div(columns, panel_width) : columns;
  const Int share = ceil_div(units, warps);
  Int ways = 1;
  while (kernel.blocks && ways < block_warps && units * ways * 2 <= warps && ways * 2 * max_block_size <= depth)
    ways *= 2;
  const Int row_bytes = rows * (kernel.rounds_rows ? depth * 3 / 2 : depth * static_cast<Int>(size_of(element)));
  const Int stage_bytes = kernel.blocks ? kernel.blocks->panel_bytes(max_block_size) : float_stage_bytes;
  const Int steps = share * (kernel.blocks ? ceil_div(depth, max_block_size * ways)
                                           : ceil_div(depth * static_cast<Int>(size_of(element)), stage_bytes));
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
  code.line("static constexpr int stages = {}, is_brief = {};", stages, stages == steps);
  code.line("static constexpr bool rounds = {}, has_gain = {}, is_gated = {};", kernel.rounds_rows,
            kernel.norm_epsilon.has_value(), kernel.streams.size() > 2 && !kernel.norm_epsilon);
  if (kernel.blocks) print_format(code, *kernel.blocks);
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  BodyPrinter printer = BodyPrinter(code, body, 1)
                            .with(kernel.coordinate(1), "row", true)
                            .with(kernel.coordinate(2), "0", true)
                            .with(kernel.coordinate(3), "0", true);
  for (std::size_t i = 0; i < kernel.streams.size(); ++i) {
    const lir::Access& stream = kernel.streams[i];
    code.line("DEVICE const {}* {} const {{ return b{} + {}; }}", memory_type(kernel.buffers[stream.buffer]),
              std::array{"lhs(int row)", "weights()", "factors(int row)"}.at(i), stream.buffer,
              printer.index(stream.offset));
  }
  if (kernel.norm_epsilon) code.line("static constexpr f32 epsilon = {:e};", *kernel.norm_epsilon);
  print_epilogue(code, kernel, 1);
  close_problem(code, kernel, block_warps * 32, rows == 1 ? 2 : 1,
                kernel.blocks ? "block_matvec(problem);" : "matvec(problem);");
  return {code.text(), ceil_div(ceil_div(units, share) * ways, block_warps), block_warps * 32,
          static_cast<int>(block_warps * stages * stage_bytes + row_bytes)};
}

}  // namespace ferrule::cuda
