// Describes sorts, compactions, suppressions and Fourier transforms to their skeletons.
#include "codegen/cuda/algorithms.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "codegen/butterflies.hpp"
#include "kernel/algorithm.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel;

constexpr int warp_threads = 32;

Int power_above(Int x) { return static_cast<Int>(std::bit_ceil(static_cast<std::uint64_t>(x))); }
Int power_below(Int x) { return static_cast<Int>(std::bit_floor(static_cast<std::uint64_t>(x))); }

/// A problem has `result()`, `row_length()`, and a function of the position for each operand.
class Problem {
 public:
  Problem(const Kernel& kernel, std::string_view skeleton, const std::vector<std::string_view>& operands)
      : kernel_(kernel), body_(lir::vectorize(kernel, std::nullopt, 1)) {
    code.line("#include \"{}\"", skeleton);
    open_problem(code, kernel, 1);
    code.line("DEVICE auto result() const {{ return b{}; }}", kernel.only_store().access.buffer);
    size("row_length", row_length(kernel));
    for (std::size_t i = 0; const int id : algorithm_operands(kernel)) operand(operands.at(i++), id);
  }

  void size(std::string_view name, Expr value) {
    code.line("DEVICE i64 {}() const {{ return {}; }}", name, BodyPrinter(code, body_, 1).index(value));
  }

  Schedule finish(const std::string& call, Expr blocks, Int threads, Int shared_bytes = 0) {
    close_problem(code, kernel_, static_cast<int>(threads), 1, call);
    return {code.text(), blocks, static_cast<int>(threads), static_cast<int>(shared_bytes)};
  }

  Code code;

 private:
  void operand(std::string_view name, int id) {
    std::optional<BodyPrinter> printer(BodyPrinter(code, body_, 1));
    std::vector<std::string> parameters;
    // The last outer axis is that of the result.
    for (int axis = 0; axis <= position_axis(kernel_); ++axis) {
      if (axis == kernel_.outer_axes - 1) continue;
      parameters.push_back(fmt::format("at{}", axis));
      printer.emplace(printer->with(kernel_.coordinate(axis), parameters.back()));
    }
    code.line("DEVICE {} {}(i64 {}) const {{", register_type(kernel_.body[id].dtype), name,
              fmt::join(parameters, ", i64 "));
    code.line("return {};", printer->value(id));
    code.add("}");
  }

  const Kernel& kernel_;
  const lir::Vectorized body_;
};

Schedule schedule_sort_runs(const Kernel& kernel) {
  // A smaller tile makes more blocks of short rows. Fewer words in a thread make more threads, and more rounds.
  constexpr Int least_tile = 1024;
  const lir::SortSizes sizes(kernel);
  const Int longest = sizes.longest.range().high;
  const bool filters = longest > ir::sort_tile;
  if (filters && sizes.kept.range().high > row_limits.most_kept)
    fail("on a GPU, sort_runs keeps at most {} words of a run longer than {}", row_limits.most_kept, ir::sort_tile);
  const Int tile = power_above(std::clamp(longest, least_tile, ir::sort_tile));
  const Int held = tile > least_tile ? 16 : 8;
  const Expr width = ir::doubled_until(held, sizes.longest, tile);

  Problem problem(kernel, "sort.cuh", {"word"});
  problem.code.line("static constexpr bool filters = {};", filters);
  problem.size("rows", kernel.extents.front());
  problem.size("runs", sizes.runs);
  problem.size("run", sizes.run);
  problem.size("kept", sizes.kept);
  problem.size("length", sizes.length);
  problem.size("width", width);
  return problem.finish(fmt::format("sort_runs<{}, {}>(problem);", tile, held),
                        sym::ceil_div(kernel.extents.front() * width, tile) * sizes.runs, tile / held);
}

Schedule schedule_merge_runs(const Kernel& kernel) {
  constexpr Int held = 16;
  Problem problem(kernel, "sort.cuh", {"word", "level"});
  return problem.finish(fmt::format("merge_runs<{}, {}>(problem);", ir::sort_tile, held),
                        kernel.extents.front() * sym::ceil_div(row_length(kernel), ir::sort_tile),
                        ir::sort_tile / held);
}

static_assert(ir::flag_words == warp_threads && ir::flag_word_bits == warp_threads);
constexpr Int compaction_warps = 4;

Schedule schedule_pack_flags(const Kernel& kernel) {
  Problem problem(kernel, "compaction.cuh", {"is_set"});
  const Expr blocks = sym::floor_div(row_length(kernel), ir::flag_block) + 1;
  problem.size("blocks", blocks);
  return problem.finish("pack_flags(problem);", sym::ceil_div(blocks, compaction_warps),
                        compaction_warps * warp_threads);
}

Schedule schedule_flag_offsets(const Kernel& kernel) {
  Problem problem(kernel, "compaction.cuh", {"bits", "start"});
  problem.size("blocks", kernel.extents.front());
  problem.size("length", algorithm_size(kernel, 0));
  return problem.finish("flag_offsets(problem);", sym::ceil_div(kernel.extents.front(), compaction_warps),
                        compaction_warps * warp_threads);
}

Schedule schedule_suppress(const Kernel& kernel) {
  Problem problem(kernel, "suppress.cuh", {"y1", "x1", "y2", "x2", "count", "limit", "threshold"});
  problem.size("classes", kernel.extents[1]);
  return problem.finish("suppress(problem);", kernel.extents[0] * kernel.extents[1], Int{warp_threads} * warp_threads);
}

void print_butterfly(Code& code, Int radix, DType dtype) {
  using Kind = codegen::Butterfly::Step::Kind;
  const codegen::Butterfly program = codegen::butterfly_of(radix);
  code.line("static DEVICE void butterfly(Complex<Real> (&x)[{}]) {{", radix);
  std::vector<std::string> values;
  for (Int part = 0; part < 2 * radix; ++part) {
    values.push_back(code.fresh_name());
    code.line("const Real {} = x[{}].{};", values.back(), part / 2, part % 2 == 0 ? "re" : "im");
  }
  for (const auto& [kind, a, b, factor] : program.steps) {
    const std::string number = literal({.real = factor}, dtype);
    std::string value = fmt::format("{} {} {}", values[a], kind == Kind::add ? '+' : '-', values[b]);
    if (kind == Kind::scale) value = fmt::format("{} * {}", values[a], number);
    if (kind == Kind::add_scaled) value = fmt::format("multiply_add({}, {}, {})", values[a], number, values[b]);
    values.push_back(code.fresh_name());
    code.line("const Real {} = {};", values.back(), value);
  }
  for (int bin = 0; const auto& [re, im] : program.results)
    code.line("x[{}] = {{{}, {}}};", bin++, values[re], values[im]);
  code.add("}");
}

/// As `fft.cuh` pads a row.
Int pitch_of(Int points) { return (points + points / 16 + points / 256) | 1; }

Schedule schedule_fft(const Kernel& kernel) {
  constexpr Int usual_tile_points = 1024;
  // Where neighbouring rows are neighbours in memory, this many fill whole sectors.
  constexpr Int rows_abreast = 8;
  constexpr Int points_per_thread = 8;
  constexpr Int least_symbolic_points = 16;
  const lir::FftShape shape(kernel);
  const auto& algorithm = kernel.as<lir::Algorithm>();
  const DType dtype = kernel.buffers[kernel.only_store().access.buffer];
  const Int most = row_limits.most_fft_points;
  if (shape.points.range().high > most) fail("on a GPU, one fft kernel takes at most {} points", most);
  const Expr rows = kernel.extents[lir::FftShape::row_axis];
  const bool sums = algorithm.layout == ir::FftLayout::power;

  Expr tile_rows = sym::floor_div(most, ir::doubled_until(least_symbolic_points, shape.points, most));
  Int tile_points = most;
  Int shared_points = pitch_of(most) + most / least_symbolic_points;
  if (const auto points = shape.points.constant()) {
    const bool is_across = shape.reads_across || algorithm.layout == ir::FftLayout::columns;
    const Int wanted = std::max(usual_tile_points / *points, is_across ? rows_abreast : 1);
    const Int count = std::min(power_below(std::min(wanted, most / *points)), std::max<Int>(rows.range().high, 1));
    tile_rows = count;
    tile_points = count * *points;
    shared_points = count * pitch_of(*points);
  }
  const Expr block_rows = sums ? ir::summed_rows : tile_rows;

  Problem problem(kernel, "fft.cuh", {"cosine", "sine", "scale", "re", "im"});
  Code& code = problem.code;
  code.line("using Real = {};", register_type(dtype));
  code.line("static constexpr bool is_real = {}, is_packed = {}, is_inverse = {};", shape.is_real, shape.is_packed,
            algorithm.is_inverse);
  code.line("static constexpr bool is_symbolic = {}, reads_across = {};", !shape.points.constant(), shape.reads_across);
  code.line("static constexpr Layout layout = Layout({});", static_cast<int>(algorithm.layout));
  problem.size("rows", rows);
  problem.size("points", shape.points);
  problem.size("bins", shape.bins);
  problem.size("tile_rows", tile_rows);
  problem.size("block_rows", block_rows);
  const Ints radices = shape.points.constant() ? shape.radices : Ints{2, 4};
  for (const Int radix : std::set(radices.begin(), radices.end())) print_butterfly(code, radix, dtype);
  const Int threads =
      (tile_points + points_per_thread * warp_threads - 1) / (points_per_thread * warp_threads) * warp_threads;
  return problem.finish(
      fmt::format("Fft<Problem, {}>(problem).run();", fmt::join(joined({threads}, shape.radices), ", ")),
      kernel.extents[lir::FftShape::group_axis] * sym::ceil_div(rows, block_rows), threads,
      shared_points * 2 * static_cast<Int>(size_of(dtype)));
}

}  // namespace

Schedule schedule_algorithm(const Kernel& kernel) {
  static const std::map<const ir::Op*, Schedule (*)(const Kernel&)> schedules{
      {&ir::op::sort_runs, schedule_sort_runs},   {&ir::op::merge_runs, schedule_merge_runs},
      {&ir::op::pack_flags, schedule_pack_flags}, {&ir::op::flag_offsets, schedule_flag_offsets},
      {&ir::op::suppress, schedule_suppress},     {&ir::op::fft, schedule_fft}};
  return schedules.at(kernel.as<lir::Algorithm>().op)(kernel);
}

}  // namespace ferrule::cuda
