// Describes attention, or one of the products of its gradient, to a skeleton.
#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "codegen/cuda/tensor_maps.hpp"
#include "codegen/cuda/wgmma.hpp"
#include "kernel/masks.hpp"

namespace ferrule::cuda {
namespace {

using lir::Attention, lir::Kernel;
using lir::Instruction;
using enum Attention::Axis;

// These repeat the skeletons' constants.
// Of attention with few queries: for few heads, and for many.
constexpr int spread_warps = 8;
constexpr int packed_warps = 2;
// The keys that one of those warps takes at once on the tensor cores.
constexpr Int run_keys = 16;
constexpr Int min_packed_heads = 512;
constexpr int block_threads = 128;
constexpr int block_rows = 64;
constexpr int panel_bytes = 64 * stage_row_bytes;
// For addresses and logits. With more, fewer blocks share an SM, and with fewer they spill.
constexpr int spare_registers = 56;

constexpr Int max_few_queries = 8;
// Of all the few queries together, whose parts are merged in shared memory.
constexpr Int max_few_results = 1024;
// A warp holds its result in registers.
constexpr Int max_head_width = 256;

int panels_of(Int width, DType element) {
  return static_cast<int>((width * static_cast<Int>(size_of(element)) + stage_row_bytes - 1) / stage_row_bytes);
}

DType element_of(const Kernel& kernel) {
  return kernel.buffers[kernel.as<Attention>().scores.front().queries.access.buffer];
}

bool has_values(const Kernel& kernel) { return kernel.as<Attention>().weighing != ir::Weighing::statistics; }

int width_of(const Kernel& kernel, int axis) {
  return axis < kernel.axes() ? static_cast<int>(*kernel.extents[axis].constant()) : 0;
}

int score_panels_of(const Kernel& kernel) {
  return panels_of(width_of(kernel, key_width_axis), element_of(kernel)) +
         panels_of(width_of(kernel, second_width_axis), element_of(kernel));
}

int value_panels_of(const Kernel& kernel) {
  return has_values(kernel) ? panels_of(width_of(kernel, value_width_axis), element_of(kernel)) : 0;
}

/// Each with its name in the skeletons.
std::vector<std::pair<std::string, Attention::Operand>> named_operands(const Attention& attention) {
  std::vector<std::pair<std::string, Attention::Operand>> operands;
  for (std::string suffix; const auto& [queries, keys] : attention.scores) {
    operands.emplace_back("q" + suffix, queries);
    operands.emplace_back("k" + suffix, keys);
    suffix = "2";
  }
  operands.emplace_back("v", attention.values);
  return operands;
}

bool is_indexed(const Attention::Operand& operand) { return !operand.access.dependencies().empty(); }

/// Whether the rows of each aligned run of keys lie one after the other, as they do within a page.
bool lies_in_runs(const Kernel& kernel, const lir::Access& access, Int row_length) {
  const Expr keys = kernel.extents[key_axis];
  if (keys.divisor() % run_keys != 0) return false;
  const Exprs place = ir::coordinates_of(Exprs{sym::floor_div(keys, run_keys), run_keys}, kernel.axes());
  const auto stride_in_run = [&](Expr e) {
    return sym::stride_along(
        sym::substitute(e, sym::replacing(kernel.coordinate(key_axis), place[0] * run_keys + place[1])), place[1]);
  };
  const std::function<bool(int)> is_same_in_run = [&](int id) {
    const Instruction& step = kernel.body[id];
    const bool is_plain =
        step.kind == Instruction::Kind::check ||
        (step.kind == Instruction::Kind::load && step.access.guards.empty() && stride_in_run(step.access.offset) == 0);
    return is_plain && std::ranges::all_of(step.dependencies(), is_same_in_run);
  };
  return stride_in_run(access.offset) == row_length && std::ranges::all_of(access.dependencies(), is_same_in_run);
}

/// As in the gradients of queries and of keys.
bool values_are_keys(const Kernel& kernel) {
  const lir::Access& keys = kernel.as<Attention>().scores.front().keys.access;
  const lir::Access& values = kernel.as<Attention>().values.access;
  return keys.buffer == values.buffer && kernel.extents[value_width_axis] == kernel.extents[key_width_axis] &&
         keys.offset - kernel.coordinate(key_width_axis) == values.offset - kernel.coordinate(value_width_axis);
}

class AttentionPrinter {
 public:
  AttentionPrinter(const Kernel& kernel, std::string_view skeleton, int lanes)
      : kernel_(kernel), body_(lir::vectorize(kernel, std::nullopt, 1)), masks_(lir::masks_of(kernel)) {
    const auto& attention = kernel.as<Attention>();
    code.line("#include \"{}.cuh\"", skeleton);
    open_problem(code, kernel, lanes);
    code.line("using Element = {};", memory_type(element_of(kernel)));
    code.line("static constexpr int key_width = {}, value_width = {}, second_width = {};",
              width_of(kernel, key_width_axis), width_of(kernel, value_width_axis),
              width_of(kernel, second_width_axis));
    code.line("static DEVICE bool is_zeroed(f32 total) {{ return {}; }}",
              std::array{"false", "total == 0", "!(total > 0)"}.at(static_cast<int>(attention.zeroing)));
    BodyPrinter printer = at("query", "key");
    code.line("DEVICE int queries() const {{ return {}; }}", printer.index(kernel.extents[query_axis]));
    code.line("DEVICE int keys() const {{ return {}; }}", printer.index(kernel.extents[key_axis]));
    for (const auto& [name, operand] : named_operands(attention)) {
      print_operand(name, operand);
      if (operand.scales) print_operand(name + "_scales", {*operand.scales, operand.row_axis, operand.width_axis});
    }
    print_logit();
    print_epilogue(code, kernel, lanes);
  }

  /// What `online_softmax.cuh` needs besides.
  void print_weighing() {
    const ir::Weighing weighing = kernel_.as<Attention>().weighing;
    code.line("static constexpr Weighing weighing = Weighing({});", static_cast<int>(weighing));
    code.line("static constexpr bool has_masks = {}, favours_late_queries = {}, only_scales = {};", !masks_.empty(),
              std::ranges::any_of(masks_, &lir::Mask::favours_late_queries),
              weighing == ir::Weighing::softmax && lir::only_scales_where_shown(kernel_, masks_));
    print_masks();
  }

  void print_masks() {
    for (const bool is_any : {true, false}) {
      code.line("DEVICE bool shows_{}(int head, int first_query, int last_query, int first_key, int last_key) const {{",
                is_any ? "any" : "all");
      for (const lir::Mask& mask : masks_) {
        // The best corner of the rectangle decides the one question, and the worst the other.
        BodyPrinter corner = at(mask.favours_late_queries == is_any ? "last_query" : "first_query",
                                mask.favours_late_keys == is_any ? "last_key" : "first_key");
        code.line("if ({} != {}) return false;", corner.value(mask.test), mask.shows_if);
      }
      code.add("return true;");
      code.add("}");
    }
  }

  /// Before the previous kernel has ended, a table of pages may still change. So it is read past the first-level cache,
  /// and a bad entry is no error.
  void print_prefetch() {
    code.add("DEVICE void prefetch_keys(int head, int key) const {");
    code.add("constexpr int count = has_runs ? 16 : 1;");
    code.add("IndexError failure{};");
    BodyPrinter printer = at("0", "key")
                              .with(kernel_.coordinate(key_width_axis), "0", true)
                              .with(kernel_.coordinate(value_width_axis), "0", true);
    const std::function<void(int)> read_early = [&](int id) {
      const Instruction& instruction = kernel_.body[id];
      std::ranges::for_each(instruction.dependencies(), read_early);
      if (instruction.kind != Instruction::Kind::load || !instruction.access.guards.empty()) return;
      printer.set(id, fmt::format("static_cast<const volatile {}*>(b{})[{}]", memory_type(instruction.dtype),
                                  instruction.access.buffer, printer.index(instruction.access.offset)));
    };
    for (const auto& [name, operand] : named_operands(kernel_.as<Attention>())) {
      if (operand.row_axis != key_axis) continue;
      std::ranges::for_each(operand.access.dependencies(), read_early);
      code.line("prefetch_rows<has_runs>(b{} + {}, count * key_width);", operand.access.buffer,
                printer.index(operand.access.offset));
      if (!operand.scales) continue;
      std::ranges::for_each(operand.scales->dependencies(), read_early);
      code.line("prefetch_rows<has_runs>(b{} + {}, count * key_width / 32);", operand.scales->buffer,
                printer.index(operand.scales->offset));
    }
    code.add("}");
  }

  void print_of_head(std::string_view name, Expr e) {
    code.line("DEVICE i64 {}(int head = 0) const {{ return {}; }}", name, at("0", "0").index(e));
  }

  Code code;

 private:
  BodyPrinter at(const std::string& query, const std::string& key) {
    return BodyPrinter(code, body_, 1)
        .with(kernel_.coordinate(head_axis), "head", true)
        .with(kernel_.coordinate(query_axis), query, true)
        .with(kernel_.coordinate(key_axis), key, true);
  }

  /// Prints a function that gives the start of a row.
  void print_operand(const std::string& name, const Attention::Operand& operand) {
    code.line("DEVICE auto {}(int head, int {}) const {{", name, operand.row_axis == query_axis ? "query" : "key");
    // The skeletons ask for the addresses of keys past the last, and read nothing there.
    if (is_indexed(operand))
      code.line("if (keys() == 0) return b{};\nkey = max(min(key, keys() - 1), 0);", operand.access.buffer);
    BodyPrinter start = at("query", "key").with(kernel_.coordinate(operand.width_axis), "0", true);
    code.line("return b{} + {};", operand.access.buffer, start.index(operand.access.offset));
    code.add("}");
  }

  void print_logit() {
    code.add(
        "DEVICE f32 logit(int head, int query, int key, f32 score, f32 second = 0, bool is_shown = false) const {");
    BodyPrinter printer = at("query", "key");
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      if (kernel_.body[id].kind == Instruction::Kind::score)
        printer.set(id, kernel_.body[id].pair == 0 ? "score" : "second");
    }
    for (const lir::Mask& mask : masks_)
      printer.set(mask.test, fmt::format("(is_shown ? {} : {})", mask.shows_if, printer.value(mask.test)));
    code.line("return {};", printer.value(kernel_.logit()));
    code.add("}");
  }

  const Kernel& kernel_;
  const lir::Vectorized body_;
  const std::vector<lir::Mask> masks_;
};

Schedule schedule_few_queries(const Kernel& kernel, int warps) {
  AttentionPrinter printer(kernel, "few_queries", 2);
  const auto& attention = kernel.as<Attention>();
  printer.code.line("static constexpr bool scales_keys = {}, scales_values = {};",
                    attention.scores.front().keys.scales.has_value(), attention.values.scales.has_value());
  const auto has_runs = [&](const Attention::Operand& operand) {
    const int width = width_of(kernel, key_width_axis);
    return lies_in_runs(kernel, operand.access, width) &&
           (!operand.scales || lies_in_runs(kernel, *operand.scales, width / slab_size));
  };
  printer.code.line("static constexpr bool has_runs = {};",
                    has_runs(attention.scores.front().keys) && has_runs(attention.values));
  printer.print_prefetch();
  printer.code.line("static constexpr int query_count = {}, warps = {};", kernel.extents[query_axis], warps);
  printer.print_masks();
  const bool is_tensor = is_half(element_of(kernel));
  // More small blocks would spill registers in each turn.
  const bool is_light = width_of(kernel, key_width_axis) <= 128 && is_tensor;
  const int blocks_per_sm = warps == spread_warps ? (is_light ? 2 : 1) : (is_light ? 6 : 4);
  close_problem(printer.code, kernel, 32 * warps, blocks_per_sm,
                fmt::format("attention<{}Warp<Problem>>(problem);", is_tensor ? "Tensor" : "Plain"));
  // A part for each warp, and for each block of the cluster.
  return {printer.code.text(), kernel.extents[head_axis], 32 * warps,
          width_of(kernel, query_axis) * 2 * warps * (width_of(kernel, value_width_axis) + 4) * 4};
}

AttentionPrinter printer_for_blocks(const Kernel& kernel, std::string_view skeleton) {
  AttentionPrinter printer(kernel, skeleton, has_values(kernel) ? lanes_for(kernel, value_width_axis) : 2);
  printer.print_weighing();
  return printer;
}

Expr blocks_of(const Kernel& kernel, int rows) {
  return kernel.extents[head_axis] * sym::ceil_div(kernel.extents[query_axis], rows);
}

Schedule schedule_blocks(const Kernel& kernel, const Target& target) {
  const auto shared_bytes = [&](int stages) {
    const int stage_panels = score_panels_of(kernel) + (values_are_keys(kernel) ? 0 : value_panels_of(kernel));
    return (score_panels_of(kernel) + stages * stage_panels) * panel_bytes;
  };
  const int stages = shared_bytes(2) <= target.shared_bytes() ? 2 : 1;
  Code code = printer_for_blocks(kernel, "attention").code;
  code.line("static constexpr int stages = {}, allows_tf32 = {}, values_are_keys = {};", stages, target.allows_tf32,
            values_are_keys(kernel));
  const int result_panels = has_values(kernel) ? panels_of(width_of(kernel, value_width_axis), DType::f16) : 0;
  const int registers = 32 * (static_cast<int>(kernel.as<Attention>().scores.size()) + result_panels) + spare_registers;
  const int resident = std::min(65536 / block_threads / registers, target.shared_bytes() / shared_bytes(stages));
  close_problem(code, kernel, block_threads, std::max(resident, 1), "attention(problem);");
  return {code.text(), blocks_of(kernel, block_rows), block_threads, shared_bytes(stages), {block_rows, 64, stages}};
}

int persistent_shared_bytes(const Kernel& kernel, const Tiling& tiling) {
  const int lines = score_panels_of(kernel) * tiling.rows +
                    tiling.stages * (score_panels_of(kernel) + value_panels_of(kernel)) * tiling.columns;
  return lines * stage_row_bytes + (1 + 2 * tiling.stages) * stage_barrier_bytes;
}

/// Nothing unless TMA can load all the operands.
std::optional<Schedule> schedule_persistent(const Kernel& kernel, const Tiling& tiling) {
  constexpr std::array map_names{"q", "k", "q2", "k2", "v"};
  AttentionPrinter printer = printer_for_blocks(kernel, "persistent_attention");
  std::vector<TensorMap> maps(map_names.size());
  for (const auto& [name, operand] : named_operands(kernel.as<Attention>())) {
    if (name == "v" && !has_values(kernel)) continue;
    const auto axis = [&](int number) { return Axis{kernel.coordinate(number), kernel.extents[number]}; };
    const auto matrix = as_strided(kernel, operand.access, axis(operand.width_axis), axis(operand.row_axis));
    if (!matrix || is_indexed(operand)) return std::nullopt;
    maps[std::ranges::find(map_names, name) - map_names.begin()] =
        strided_map(*matrix, operand.row_axis == query_axis ? tiling.rows : tiling.columns);
    printer.print_of_head(name + "_start", matrix->start);
  }
  printer.print_of_head("heads", kernel.extents[head_axis]);
  Code& code = printer.code;
  code.line("static constexpr int tile_rows = {}, tile_columns = {}, stages = {};", tiling.rows, tiling.columns,
            tiling.stages);
  print_wgmma(code, "multiply_keys", {element_of(kernel), tiling.columns});
  if (has_values(kernel)) {
    print_wgmma(code, "multiply_values", {element_of(kernel), width_of(kernel, value_width_axis), false, true, true});
  }
  const int threads = 2 * tiling.rows + block_threads;
  close_problem(code, kernel, threads, 1, "attention(problem, maps);", true);
  return Schedule{.source = code.text(),
                  .blocks = blocks_of(kernel, tiling.rows),
                  .threads = threads,
                  .shared_bytes = persistent_shared_bytes(kernel, tiling),
                  .tiling = tiling,
                  .tensor_maps = maps};
}

/// For two consumers and for three, with as many keys as registers and shared memory allow.
std::vector<Tiling> persistent_tilings(const Kernel& kernel, const Target& target) {
  constexpr int least_spare_registers = 32;
  constexpr int fewest_keys_for_three = 96;
  const int products = static_cast<int>(kernel.as<Attention>().scores.size());
  const auto fits = [&](const Tiling& tiling) {
    // The scores, the weights in half as many, and the result.
    const int needed = tiling.columns / 2 * products +
                       (has_values(kernel) ? tiling.columns / 4 + width_of(kernel, value_width_axis) / 2 : 0);
    return needed + least_spare_registers <= (tiling.rows == 128 ? 232 : 160) &&
           persistent_shared_bytes(kernel, tiling) <= target.shared_bytes();
  };
  std::vector<Tiling> tilings;
  for (const int rows : {128, 192}) {
    for (const int keys : {128, 96, 64}) {
      Tiling tiling{rows, keys, 3, Tiling::Style::cooperative};
      if (!fits(tiling)) tiling.stages = 2;
      if (!fits(tiling) || (rows > 128 && keys * products < fewest_keys_for_three)) continue;
      tilings.push_back(tiling);
      break;
    }
  }
  return tilings;
}

}  // namespace

bool attention_fits(const Target& target, DType stored, Int key_width, Int value_width, Int second_width) {
  if ((!is_half(stored) && stored != DType::f32) || std::min(key_width, value_width) == 0 ||
      std::max({key_width, value_width, second_width}) > max_head_width)
    return false;
  const int panels =
      2 * (panels_of(key_width, stored) + panels_of(second_width, stored)) + panels_of(value_width, stored);
  return panels * panel_bytes <= target.shared_bytes();
}

bool splits_keys(Int queries, Int key_width, Int value_width) {
  return queries > 0 && queries <= max_few_queries && value_width == key_width && key_width % 8 == 0 &&
         queries * key_width <= max_few_results;
}

bool splits_keys(const Kernel& kernel) {
  return kernel.as<Attention>().weighing == ir::Weighing::softmax &&
         splits_keys(kernel.extents[query_axis].constant().value_or(0), width_of(kernel, key_width_axis),
                     width_of(kernel, value_width_axis));
}

std::vector<Schedule> schedule_attention(const Kernel& kernel, const Target& target, Breadth breadth) {
  if (splits_keys(kernel)) {
    std::vector schedules{schedule_few_queries(kernel, spread_warps)};
    if (breadth != Breadth::one && kernel.extents[head_axis].range().high > min_packed_heads)
      schedules.push_back(schedule_few_queries(kernel, packed_warps));
    return schedules;
  }
  std::vector<Schedule> schedules{schedule_blocks(kernel, target)};
  if (!target.has_warpgroups() || !is_half(element_of(kernel)) || breadth == Breadth::one) return schedules;
  for (const Tiling& tiling : persistent_tilings(kernel, target)) {
    if (kernel.extents[query_axis].range().high <= tiling.rows - block_rows) continue;
    if (auto schedule = schedule_persistent(kernel, tiling)) schedules.push_back(std::move(*schedule));
  }
  return schedules;
}

}  // namespace ferrule::cuda
