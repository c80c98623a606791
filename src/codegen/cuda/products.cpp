// Describes a product to its skeleton, in each tiling that some sizes would choose.
#include <algorithm>

#include "base/check.hpp"
#include "codegen/cuda/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction;
using lir::Kernel, lir::Product;
using enum Product::Axis;

// Narrow tiles pay only while there are too few wide ones to fill the GPU.
constexpr Int few_rows = 1024;
// The largest tiles have an SM to themselves, so nothing hides their start and end. Only a long depth pays for them.
constexpr Int long_depth = 2048;
constexpr std::size_t long_epilogue = 32;

DType element_of(const Kernel& kernel) { return kernel.as<Product>().element; }
Expr depth_of(const Kernel& kernel) { return sym::product(std::span(kernel.extents).subspan(depth_axis)); }

/// Its first stages can then be fetched while the kernel before is still running.
bool has_constant_rhs(const Kernel& kernel) {
  const lir::Access& rhs = kernel.as<Product>().rhs;
  return kernel.constant_bytes[rhs.buffer] > 0 && rhs.dependencies().empty();
}

DType sum_type_of(DType element) {
  if (element == DType::u8) return DType::i32;
  return element == DType::f64 ? element : DType::f32;
}

int shared_bytes_of(const Kernel& kernel, const Tiling& tiling) {
  return std::max(tiling.stages * (tiling.rows + tiling.columns) * stage_row_bytes,
                  tiling.rows * (tiling.columns + 8) * static_cast<int>(size_of(sum_type_of(element_of(kernel)))));
}

int blocks_per_sm(const Kernel& kernel, const Tiling& tiling, const Target& target) {
  // The driver takes 1 KB for each block, and the sums take half a register for each column.
  const int sums =
      element_of(kernel) == DType::f8e4m3 || element_of(kernel) == DType::f64 ? tiling.columns : tiling.columns / 2;
  const int by_registers = 65536 / (tiling.rows * 2) / (sums + 56);
  return std::clamp((target.shared_bytes() + 1024) / (shared_bytes_of(kernel, tiling) + 1024), 1, by_registers);
}

/// Hopper's instruction names every one of its sums, so its text depends on the tile.
void print_warpgroup_multiply(Code& code, DType element, int columns, bool depth_is_outer = false) {
  const int count = columns / 2;
  const bool is_integer = element == DType::u8;
  std::vector<std::string> registers;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    registers.push_back(fmt::format("%{}", i));
    operands.push_back(fmt::format("\"+{}\"(sums[{}])", is_integer ? 'r' : 'f', i));
  }
  // The depth and the types, and then whether each operand is negated and whether it is transposed.
  std::string types = "k32.f32.e4m3.e4m3";
  std::string modifiers = is_integer ? "" : ", 1, 1";
  if (is_integer) types = "k32.s32.u8.s8";
  if (element == DType::f32) types = "k8.f32.tf32.tf32";
  if (is_half(element)) {
    types = fmt::format("k16.f32.{0}.{0}", name_of(element));
    modifiers += fmt::format(", {0:d}, {0:d}", depth_is_outer);
  }
  code.line("static DEVICE void multiply_async(Sum (&sums)[{}], u64 a, u64 b) {{", count);
  code.line(R"(asm volatile("wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, %{}, %{}, 1{};")", columns, types,
            fmt::join(registers, ", "), count, count + 1, modifiers);
  code.line(R"(  : {} : "l"(a), "l"(b));)", fmt::join(operands, ", "));
  code.add("}");
}

void print_operands(Code& code, const Kernel& kernel) {
  // The skeleton walks the depth as one axis, a 16-byte piece at a time.
  const Int piece = kernel.as<Product>().depth_is_outer ? 1 : 16 / static_cast<Int>(size_of(element_of(kernel)));
  const Expr k = sym::coordinate(depth_axis, sym::floor_div(depth_of(kernel), piece));
  const Exprs position = ir::joined(ir::coordinates_of(std::span(kernel.extents).first(depth_axis)),
                                    ir::unflatten(k * piece, std::span(kernel.extents).subspan(depth_axis)));
  const lir::Vectorized flat = lir::vectorize(substituted(kernel, sym::at(position)), std::nullopt, 1);
  BodyPrinter printer = BodyPrinter(code, flat, 1)
                            .with(kernel.coordinate(batch_axis), "batch", true)
                            .with(kernel.coordinate(row_axis), "row", true)
                            .with(kernel.coordinate(column_axis), "column", true)
                            .with(k, fmt::format("int(u32(k) / {})", piece), true);
  const lir::Access& lhs = flat.kernel.as<Product>().lhs;
  const lir::Access& rhs = flat.kernel.as<Product>().rhs;
  std::vector<std::string> tests{"true"};
  for (const Expr& guard : lhs.guards) tests.push_back(fmt::format("({} >= 0)", printer.index_split_by(guard, k)));
  code.line("DEVICE int rows() const {{ return {}; }}", printer.index(kernel.extents[row_axis]));
  code.line("DEVICE int columns() const {{ return {}; }}", printer.index(kernel.extents[column_axis]));
  code.line("DEVICE int depth() const {{ return {}; }}", printer.index(depth_of(kernel)));
  code.line("DEVICE bool lhs_exists(int batch, int row, int k) const {{ return {}; }}", fmt::join(tests, " & "));
  code.line("DEVICE const Element* lhs(int batch, int row, int k) const {{ return b{} + {}; }}", lhs.buffer,
            printer.index_split_by(lhs.offset, k));
  code.add("DEVICE const void* rhs(int batch, int column, int k) const {");
  code.line("return b{} + {};", rhs.buffer, printer.index_split_by(rhs.offset, k));
  code.add("}");
}

Schedule schedule_tiles(const Kernel& kernel, const Target& target, const Tiling& tiling) {
  const DType element = element_of(kernel);
  const int lanes = lanes_for(kernel, column_axis);
  Code code;
  code.add("#include \"contract.cuh\"");
  open_problem(code, kernel, lanes);
  code.line("using Element = {};", memory_type(element));
  code.line("using Sum = {};", memory_type(sum_type_of(element)));
  code.line("static constexpr bool is_f8 = {}, depth_is_outer = {};", element == DType::f8e4m3,
            kernel.as<Product>().depth_is_outer);
  code.line("static constexpr int tile_rows = {}, tile_columns = {}, stages = {};", tiling.rows, tiling.columns,
            tiling.stages);
  code.line("static constexpr bool is_batched = {}, has_constant_rhs = {};", kernel.extents[batch_axis] != 1,
            has_constant_rhs(kernel));
  code.line("static constexpr bool has_blocks = {};", kernel.as<Product>().blocks.has_value());
  const bool lacks_registers =
      kernel.body.size() > long_epilogue && tiling.rows * blocks_per_sm(kernel, tiling, target) >= 256;
  code.line("static constexpr int epilogue_round = {};", lacks_registers ? 2 : 4);
  if (kernel.as<Product>().blocks) print_format(code, *kernel.as<Product>().blocks);
  print_operands(code, kernel);
  print_epilogue(code, kernel, lanes);
  const bool uses_tensor_cores = element != DType::f64 && (element != DType::f32 || target.allows_tf32);
  if (uses_tensor_cores && target.has_warpgroups())
    print_warpgroup_multiply(code, element, tiling.columns, kernel.as<Product>().depth_is_outer);
  const int threads = tiling.rows * 2;
  std::string cores = uses_tensor_cores ? "TensorCores<Problem>" : "DoubleCores<Problem>";
  if (element == DType::f32 && !uses_tensor_cores)
    cores = fmt::format("PlainCores<Problem, {}>", lir::is_long_depth(depth_of(kernel)));
  close_problem(code, kernel, threads, blocks_per_sm(kernel, tiling, target),
                fmt::format("contract<{}>(problem);", cores));
  return {code.text(),
          kernel.extents[batch_axis] * sym::ceil_div(kernel.extents[row_axis], tiling.rows) *
              sym::ceil_div(kernel.extents[column_axis], tiling.columns),
          threads,
          shared_bytes_of(kernel, tiling),
          tiling,
          blocks_per_sm(kernel, tiling, target),
          uses_tensor_cores};
}

}  // namespace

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

std::vector<Schedule> schedule_contract(const Kernel& kernel, const Target& target, Breadth breadth) {
  if (element_of(kernel) == DType::f64) {
    std::vector<Schedule> schedules{schedule_tiles(kernel, target, {64, 64, 3})};
    if (kernel.extents[row_axis].range().high > 64 && breadth > Breadth::one)
      schedules.push_back(schedule_tiles(kernel, target, {128, 64, 4}));
    return schedules;
  }
  const bool is_f32 = element_of(kernel) == DType::f32 && !target.allows_tf32;
  const bool is_f8 = element_of(kernel) == DType::f8e4m3;
  // The first has a long ring, to hide the latency of few rows. The others have room for several blocks on an SM.
  std::vector<Tiling> tilings{{64, 64, is_f32 ? 3 : 6}};
  const bool has_many_rows = kernel.extents[row_axis].range().high > 64;
  const bool has_many_columns = kernel.extents[column_axis].range().high > 64;
  if (has_many_rows && breadth > Breadth::one) tilings.push_back({128, has_many_columns ? 128 : 64, is_f8 ? 6 : 3});
  if (breadth > Breadth::one && !is_f32) {
    if (kernel.extents[row_axis].range().low <= few_rows && !kernel.as<Product>().depth_is_outer)
      tilings.push_back({64, 32, 8});
    const bool is_wide = has_many_rows && kernel.extents[column_axis].range().high >= 256;
    const bool is_deep = breadth == Breadth::all || depth_of(kernel).range().high >= long_depth;
    if (is_wide && (is_deep || is_f8)) tilings.push_back({128, 192, 5});
    // Two sets of sums for 8-bit floats leave no registers for this one.
    if (is_wide && is_deep && !is_f8) tilings.push_back({128, 256, 4});
  }
  if (breadth == Breadth::all && !is_f32) {
    tilings.push_back({64, 64, 3});
    if (has_many_columns) tilings.insert(tilings.end(), {{64, 128, 4}, {128, 64, 3}});
    if (has_many_rows) tilings.push_back({128, 64, 4});
  }
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings) {
    if (shared_bytes_of(kernel, tiling) <= target.shared_bytes())
      schedules.push_back(schedule_tiles(kernel, target, tiling));
  }
  return schedules;
}

Schedule schedule_multiply_alone(DType element, const Target& target, int steps) {
  const bool is_f64 = element == DType::f64;
  const Tiling tiling{128, is_f64 ? 64 : 128, 1};
  Code code;
  code.add("#include \"contract.cuh\"");
  code.add("struct Problem {");
  code.line("using Element = {};", memory_type(element));
  code.line("using Sum = {};", memory_type(sum_type_of(element)));
  code.line(
      "static constexpr int tile_rows = {}, tile_columns = {}, stages = 4, is_f8 = false, depth_is_outer = false;",
      tiling.rows, tiling.columns);
  if (element != DType::f32 && !is_f64 && target.has_warpgroups())
    print_warpgroup_multiply(code, element, tiling.columns);
  code.add("};");
  code.line(R"(extern "C" __global__ void __launch_bounds__({}, 2) kernel(Problem::Sum* unused) {{)", tiling.rows * 2);
  const char* own_cores = is_f64 ? "DoubleCores" : "TensorCores";
  code.line("multiply_alone<{}<Problem>, Problem>({}, unused);", element == DType::f32 ? "PlainCores" : own_cores,
            steps);
  code.add("}");
  return {code.text(), 0, tiling.rows * 2, (tiling.rows + tiling.columns) * stage_row_bytes, tiling};
}

}  // namespace ferrule::cuda
