// Describes a product to a skeleton, for one tiling.
#include "codegen/cuda/products.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "codegen/cuda/wgmma.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction;
using lir::Kernel, lir::Product;
using enum Product::Axis;
using gpu::FlatDepth;

// Of an f32 product, whose sums would otherwise round too often.
constexpr Int most_plain_terms = 4096;
// Of the schedules for few rows and for few columns.
constexpr int narrow_threads = 256;
// A producer and two consumers.
constexpr int persistent_threads = 384;

DType element_of(const Kernel& kernel) { return kernel.as<Product>().element; }

/// Its first stages can then be fetched while the kernel before is still running.
bool has_constant_rhs(const Kernel& kernel) {
  const lir::Access& rhs = kernel.as<Product>().rhs;
  return kernel.constant_bytes[rhs.buffer] > 0 && rhs.dependencies().empty();
}

DType sum_type_of(DType element) {
  if (element == DType::u8) return DType::i32;
  return element == DType::f64 ? element : DType::f32;
}

/// For the finished tile, which takes the place of the ring.
int result_bytes_of(const Kernel& kernel, const Tiling& tiling) {
  return tiling.rows * (tiling.columns + 8) * static_cast<int>(size_of(sum_type_of(element_of(kernel))));
}

int blocks_per_sm(int shared_bytes, int threads, int registers, const Target& target) {
  constexpr int taken_by_the_driver = 1024;
  return std::clamp((target.shared_bytes() + taken_by_the_driver) / (shared_bytes + taken_by_the_driver), 1,
                    65536 / threads / registers);
}

/// Those of the epilogue that read another element for each of the result's, as that of a residual does.
std::vector<lir::Access> streamed_loads(const Kernel& kernel) {
  std::vector<lir::Access> loads = loads_of(kernel.body);
  std::erase_if(loads, [&](const lir::Access& load) {
    const auto stride = sym::stride_along(load.offset, kernel.coordinate(row_axis));
    return !load.guards.empty() || !load.dependencies().empty() || !stride || *stride == 0 ||
           sym::stride_along(load.offset, kernel.coordinate(column_axis)) != 1;
  });
  return loads;
}

/// Prints a function that gives the address of a 16-byte piece of an operand.
void print_operand(Code& code, const Kernel& kernel, bool is_lhs) {
  const auto& product = kernel.as<Product>();
  const bool depth_is_outer = is_lhs ? product.lhs_depth_is_outer : product.rhs_depth_is_outer;
  const Int piece = depth_is_outer ? 1 : 16 / static_cast<Int>(size_of(product.element));
  const FlatDepth flat(kernel, piece);
  BodyPrinter printer = BodyPrinter(code, flat.body, 1)
                            .with(kernel.coordinate(batch_axis), "batch", true)
                            .with(kernel.coordinate(is_lhs ? row_axis : column_axis), "line", true)
                            .with(is_lhs || !product.has_experts ? 0 : kernel.coordinate(row_axis), "batch", true)
                            .with(flat.k, fmt::format("int(u32(k) / {})", piece), true);
  const lir::Access& access = is_lhs ? flat.product().lhs : flat.product().rhs;
  if (is_lhs) {
    // One sign bit holds all the tests.
    std::string guards = "0";
    for (const Expr& guard : access.guards) guards += fmt::format(" | ({})", printer.index_split_by(guard, flat.k));
    code.line("DEVICE bool lhs_exists(int batch, int line, int k) const {{ return ({}) >= 0; }}", guards);
  }
  code.line("DEVICE const void* {}(int batch, int line, int k) const {{", is_lhs ? "lhs" : "rhs");
  code.line("return b{} + {};", access.buffer, printer.index_split_by(access.offset, flat.k));
  code.add("}");
}

/// Prints all that the skeletons have in common, and leaves the problem open.
Code describe(const Kernel& kernel, std::string_view skeleton, const Tiling& tiling, int threads, int epilogue_round) {
  const auto& product = kernel.as<Product>();
  const int lanes = lanes_for(kernel, column_axis);
  Code code;
  code.line("#include \"{}.cuh\"", skeleton);
  open_problem(code, kernel, lanes);
  code.line("using Element = {};", memory_type(product.element));
  code.line("using Sum = {};", memory_type(sum_type_of(product.element)));
  code.line("static constexpr bool is_f8 = {}, lhs_depth_is_outer = {}, rhs_depth_is_outer = {};",
            product.element == DType::f8e4m3, product.lhs_depth_is_outer, product.rhs_depth_is_outer);
  code.line("static constexpr int tile_rows = {}, tile_columns = {}, stages = {}, threads = {}, epilogue_round = {};",
            tiling.rows, tiling.columns, tiling.stages, threads, epilogue_round);
  code.line("static constexpr bool is_batched = {}, has_constant_rhs = {}, has_blocks = {};",
            kernel.extents[batch_axis] != 1, has_constant_rhs(kernel), product.blocks.has_value());
  if (product.blocks) print_format(code, *product.blocks);
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  for (const auto& [name, size] : {std::pair("batches", kernel.extents[batch_axis]),
                                   {"rows", kernel.extents[row_axis]},
                                   {"columns", kernel.extents[column_axis]},
                                   {"depth", depth_of(kernel)}})
    code.line("DEVICE int {}() const {{ return {}; }}", name, BodyPrinter(code, body, 1).index(size));
  for (const bool is_lhs : {true, false}) print_operand(code, kernel, is_lhs);
  print_rhs_scale(code, kernel);
  code.line("static constexpr int has_experts = {}, runs = {};", product.has_experts,
            product.runs ? product.runs->count : 0);
  if (const auto& runs = product.runs)
    code.line("DEVICE const i64* starts() const {{ return b{} + {}; }}", runs->starts.buffer,
              BodyPrinter(code, body, 1).index(runs->starts.offset));
  code.line("// The cost model counts {} for this epilogue.", epilogue_cost_of(kernel));
  print_epilogue(code, kernel, lanes);
  return code;
}

void print_multiply(Code& code, const Product& product, const Tiling& tiling) {
  print_wgmma(code, "multiply_async",
              {product.element, tiling.columns, product.lhs_depth_is_outer, product.rhs_depth_is_outer});
}

Expr tiles_of(const Kernel& kernel, const Tiling& tiling) {
  const auto& product = kernel.as<Product>();
  const Expr rows = kernel.extents[row_axis];
  const Expr down = product.has_experts ? product.expert_tiles(rows, tiling.rows)
                                        : sym::ceil_div(rows, tiling.rows * tiling.multicast) * tiling.multicast;
  return kernel.extents[batch_axis] * down * sym::ceil_div(kernel.extents[column_axis], tiling.columns);
}

Schedule schedule_block_per_tile(const Kernel& kernel, const Target& target, const Tiling& tiling) {
  // For addresses and the epilogue.
  constexpr int spare_registers = 56;
  const DType element = element_of(kernel);
  const int threads = tiling.rows * 2;
  const int shared_bytes =
      std::max(tiling.stages * (tiling.rows + tiling.columns) * stage_row_bytes, result_bytes_of(kernel, tiling));
  const int sums = element == DType::f8e4m3 || element == DType::f64 ? tiling.columns : tiling.columns / 2;
  const int resident = blocks_per_sm(shared_bytes, threads, sums + spare_registers, target);
  const bool lacks_registers = has_long_epilogue(kernel) && tiling.rows * resident >= 256;
  Code code = describe(kernel, "contract", tiling, threads, lacks_registers ? 2 : 4);
  const bool is_tensor = uses_tensor_cores(element, target);
  if (is_tensor && target.has_warpgroups()) print_multiply(code, kernel.as<Product>(), tiling);
  std::string cores = is_tensor ? "TensorCores<Problem>" : "DoubleCores<Problem>";
  if (element == DType::f32 && !is_tensor)
    cores = fmt::format("PlainCores<Problem, {}>", depth_of(kernel).range().high > most_plain_terms);
  close_problem(code, kernel, threads, resident, fmt::format("contract<{}, PlainStage<Problem>>(problem);", cores));
  Schedule schedule{code.text(), tiles_of(kernel, tiling), threads, shared_bytes, tiling, resident, is_tensor};
  schedule.splits_in_thirds = element == DType::f32 && !is_tensor;
  return schedule;
}

Schedule schedule_few_rows(const Kernel& kernel, const Target& target, const Tiling& tiling) {
  const int registers = 72 + tiling.rows * tiling.columns / 128;
  const BlockLayout& layout = *kernel.as<Product>().blocks;
  const int slab_padding = layout.format.size >= 4 * slab_size && layout.slab_bytes() % 64 == 0 ? 32 : 0;
  const int panel_bytes =
      static_cast<int>(layout.panel_bytes(packed_stage_terms)) + packed_stage_terms / slab_size * slab_padding;
  const int stage_bytes = tiling.rows * packed_stage_terms * 2 + tiling.columns / layout.width * panel_bytes;
  const int shared_bytes = std::max(tiling.stages * stage_bytes, result_bytes_of(kernel, tiling));
  const int resident = blocks_per_sm(shared_bytes, narrow_threads, registers, target);
  Code code = describe(kernel, "few_rows", tiling, narrow_threads, tiling.rows > 16 ? 2 : 1);
  code.line("static constexpr int slab_padding = {};", slab_padding);
  close_problem(code, kernel, narrow_threads, resident,
                "contract<DecodingCores<Problem>, PackedStage<Problem>>(problem);");
  return {code.text(), tiles_of(kernel, tiling), narrow_threads, shared_bytes, tiling, resident, true};
}

Schedule schedule_few_columns(const Kernel& kernel, const Target& target, const Tiling& tiling) {
  const auto shared_bytes = static_cast<int>(*sym::round_up(depth_of(kernel), 32).constant() * tiling.columns * 2);
  const int resident = blocks_per_sm(shared_bytes, narrow_threads, 128, target);
  Code code = describe(kernel, "few_columns", tiling, narrow_threads, 1);
  close_problem(code, kernel, narrow_threads, resident, "few_columns_contract(problem);");
  return {code.text(), tiles_of(kernel, tiling), narrow_threads, shared_bytes, tiling, resident, true};
}

Schedule schedule_persistent(const Kernel& kernel, const Tiling& tiling) {
  const auto& product = kernel.as<Product>();
  const bool takes_turns = tiling.style == Tiling::Style::ping_pong;
  const StridedOperands operands = strided_operands(kernel);
  const auto& [lhs, rhs, windows] = operands;
  // Where the depth is outermost, a box is one panel.
  constexpr int panel_terms = 64;
  const int rhs_lines = (product.rhs_depth_is_outer ? panel_terms : tiling.columns) / tiling.multicast;
  std::optional<TensorMap> interleaved;
  if (rhs && !product.rhs_depth_is_outer && lanes_for(kernel, column_axis) > 2)
    interleaved = interleaved_map(*rhs, rhs_lines);
  std::vector<TensorMap> maps(2);
  if (lhs) maps[0] = strided_map(*lhs, product.lhs_depth_is_outer ? panel_terms : tiling.rows);
  if (windows) maps[0] = window_map(*windows, tiling.rows);
  if (rhs) maps[1] = interleaved.value_or(strided_map(*rhs, rhs_lines));
  std::string_view lhs_feed = "gathered";
  if (lhs || windows) lhs_feed = lhs ? "strided" : "windows";
  std::string_view rhs_feed = product.blocks ? "decoded" : "gathered";
  if (rhs) rhs_feed = interleaved ? "interleaved" : "strided";

  // Of a thread's sums in one block of rows, which a round divides.
  const int count = tiling.columns / 2;
  const int held = count * tiling.rows / (takes_turns ? 64 : 128);
  const bool is_long = has_long_epilogue(kernel);
  int epilogue_round = std::min(count, is_long ? 32 : 64) / 16 * 16;
  if (held > (is_long ? 64 : 128)) epilogue_round = 16;
  while (count % epilogue_round != 0) epilogue_round -= 16;

  Code code = describe(kernel, "persistent", tiling, persistent_threads, epilogue_round);
  print_multiply(code, product, tiling);
  code.line("static constexpr Feed lhs_feed = Feed::{}, rhs_feed = Feed::{};", lhs_feed, rhs_feed);
  if (windows) print_windows(code, kernel, *windows);
  code.line("static constexpr int takes_turns = {}, multicast = {}, producer_registers = {};", takes_turns,
            tiling.multicast, operands.has_both() ? 40 : 104);
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  for (const auto& [name, matrix] : {std::pair("lhs", lhs), {"rhs", rhs}}) {
    code.line("DEVICE i64 {}_start(int batch) const {{", name);
    BodyPrinter printer = BodyPrinter(code, body, 1).with(kernel.coordinate(batch_axis), "batch", true);
    code.line("return {};", printer.index(matrix ? matrix->start : 0));
    code.add("}");
  }
  code.add("DEVICE void prefetch_epilogue(int batch, int row, int column) const {");
  BodyPrinter printer = BodyPrinter(code, body, 1)
                            .with(kernel.coordinate(batch_axis), "batch", true)
                            .with(kernel.coordinate(row_axis), "row", true)
                            .with(kernel.coordinate(column_axis), "column", true);
  for (const lir::Access& load : streamed_loads(kernel))
    code.line("prefetch(b{} + {});", load.buffer, printer.index(load.offset));
  code.add("}");
  close_problem(code, kernel, persistent_threads, 1, "persistent_contract(problem, maps);", true);
  return {.source = code.text(),
          .blocks = tiles_of(kernel, tiling),
          .threads = persistent_threads,
          .shared_bytes = tiling.stages * ((tiling.rows + tiling.columns) * stage_row_bytes + stage_barrier_bytes),
          .tiling = tiling,
          .uses_tensor_cores = true,
          .gathers = lhs_feed == "gathered" || rhs_feed == "gathered",
          .tensor_maps = maps};
}

}  // namespace

bool uses_tensor_cores(DType element, const Target& target) {
  return element != DType::f64 && (element != DType::f32 || target.allows_tf32);
}

StridedOperands strided_operands(const Kernel& kernel) {
  const FlatDepth flat(kernel, 1);
  const Product& product = flat.product();
  const auto matrix_of = [&](const lir::Access& access, int axis, bool depth_is_outer) {
    const Axis lines{kernel.coordinate(axis), kernel.extents[axis]};
    const Axis depth{flat.k, depth_of(kernel)};
    return depth_is_outer ? as_strided(kernel, access, lines, depth) : as_strided(kernel, access, depth, lines);
  };
  return {matrix_of(product.lhs, row_axis, product.lhs_depth_is_outer),
          product.blocks ? std::nullopt : matrix_of(product.rhs, column_axis, product.rhs_depth_is_outer),
          as_windows(kernel)};
}

bool has_long_epilogue(const Kernel& kernel) {
  constexpr std::size_t most_instructions = 32;
  return kernel.body.size() > most_instructions;
}

int epilogue_cost_of(const Kernel& kernel) {
  constexpr int streamed_load_cost = 6;
  return lir::cost_of(kernel.body) + streamed_load_cost * static_cast<int>(streamed_loads(kernel).size());
}

Schedule schedule_tiling(const Kernel& kernel, const Target& target, const Tiling& tiling) {
  switch (tiling.style) {
    case Tiling::Style::block_per_tile: return schedule_block_per_tile(kernel, target, tiling);
    case Tiling::Style::few_rows: return schedule_few_rows(kernel, target, tiling);
    case Tiling::Style::few_columns: return schedule_few_columns(kernel, target, tiling);
    default: return schedule_persistent(kernel, tiling);
  }
}

void print_rhs_scale(Code& code, const Kernel& kernel) {
  const std::optional<lir::Access>& scales = kernel.as<Product>().rhs_scales;
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  code.add("DEVICE f32 rhs_scale(int column, int term) const {");
  BodyPrinter printer = BodyPrinter(code, body, 1)
                            .with(kernel.coordinate(column_axis), "column", true)
                            .with(kernel.coordinate(depth_axis), "term", true);
  code.line("return {};", scales ? fmt::format("widen(b{}[{}])", scales->buffer, printer.index(scales->offset)) : "1");
  code.add("}");
}

void print_epilogue(Code& code, const Kernel& kernel, int lanes) {
  const lir::Vectorized body = lir::vectorize(kernel, column_axis, lanes);
  BodyPrinter printer = BodyPrinter(code, body, lanes)
                            .with(kernel.coordinate(batch_axis), "batch", true)
                            .with(kernel.coordinate(row_axis), "row", true)
                            .with(body.group, "group", true);
  printer.set(kernel.find(Instruction::Kind::product), lanes == 1 ? "sums[0]" : "sums[lane]");
  const std::string sum = register_type(kernel.body[kernel.find(Instruction::Kind::product)].dtype);
  code.line("DEVICE Result compute(int batch, int row, int group, const {}* sums) const {{", sum);
  code.line("return {};", BodyPrinter(printer).result());
  code.add("}");
  code.line("DEVICE void store(int batch, int row, int group, const {}* sums, const Result& result) const {{", sum);
  printer.store("result");
  code.add("}");
}

Schedule schedule_multiply_alone(DType element, const Target& target, int steps) {
  const bool is_f64 = element == DType::f64;
  const Tiling tiling{128, is_f64 ? 64 : 128, 1};
  Code code;
  code.add("#include \"contract.cuh\"");
  code.add("struct Problem {");
  code.line("using Element = {};", memory_type(element));
  code.line("using Sum = {};", memory_type(sum_type_of(element)));
  code.line("static constexpr int tile_rows = {}, tile_columns = {}, stages = 4;", tiling.rows, tiling.columns);
  code.add("static constexpr bool is_f8 = false, lhs_depth_is_outer = false, rhs_depth_is_outer = false;");
  if (element != DType::f32 && !is_f64 && target.has_warpgroups())
    print_wgmma(code, "multiply_async", {element, tiling.columns});
  code.add("};");
  code.line(R"(extern "C" __global__ void __launch_bounds__({}, 2) kernel(Problem::Sum* unused) {{)", tiling.rows * 2);
  const char* own_cores = is_f64 ? "DoubleCores" : "TensorCores";
  code.line("multiply_alone<{}<Problem>, Problem>({}, unused);", element == DType::f32 ? "PlainCores" : own_cores,
            steps);
  code.add("}");
  return {code.text(), 0, tiling.rows * 2, (tiling.rows + tiling.columns) * stage_row_bytes, tiling};
}

}  // namespace ferrule::cuda
