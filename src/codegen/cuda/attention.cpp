// Describes attention, or one of the products of its gradient, to a skeleton.
#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "kernel/masks.hpp"

namespace ferrule::cuda {
namespace {

using lir::Attention, lir::Kernel;
using lir::Instruction;
using enum Attention::Axis;

// These repeat the skeletons' constants.
constexpr int few_queries_threads = 256;
constexpr int block_threads = 128;
constexpr int block_rows = 64;
constexpr int panel_bytes = 64 * stage_row_bytes;
// For addresses and logits. With more, fewer blocks share an SM, and with fewer they spill.
constexpr int spare_registers = 56;

constexpr Int max_few_queries = 8;

int width_of(const Kernel& kernel, int axis) {
  return axis < kernel.axes() ? static_cast<int>(*kernel.extents[axis].constant()) : 0;
}

bool is_indexed(const Attention::Operand& operand) { return !operand.access.dependencies().empty(); }

/// As in the gradients of queries and of keys.
bool values_are_keys(const Kernel& kernel) {
  const lir::Access& keys = kernel.as<Attention>().scores.front().keys.access;
  const lir::Access& values = kernel.as<Attention>().values.access;
  return keys.buffer == values.buffer && kernel.extents[value_width_axis] == kernel.extents[key_width_axis] &&
         keys.offset - kernel.coordinate(key_width_axis) == values.offset - kernel.coordinate(value_width_axis);
}

class AttentionPrinter {
 public:
  AttentionPrinter(const Kernel& kernel, std::string_view skeleton)
      : kernel_(kernel), body_(lir::vectorize(kernel, std::nullopt, 1)), masks_(lir::masks_of(kernel)) {
    const auto& attention = kernel.as<Attention>();
    code.line("#include \"{}.cuh\"", skeleton);
    open_problem(code, kernel, 2);
    code.line("using Element = {};", memory_type(kernel.buffers[attention.scores.front().queries.access.buffer]));
    code.line("static constexpr int key_width = {}, value_width = {}, second_width = {};",
              width_of(kernel, key_width_axis), width_of(kernel, value_width_axis),
              width_of(kernel, second_width_axis));
    code.line("static DEVICE bool is_zeroed(f32 total) {{ return {}; }}",
              std::array{"false", "total == 0", "!(total > 0)"}.at(static_cast<int>(attention.zeroing)));
    BodyPrinter printer = at("query", "key");
    code.line("DEVICE int queries() const {{ return {}; }}", printer.index(kernel.extents[query_axis]));
    code.line("DEVICE int keys() const {{ return {}; }}", printer.index(kernel.extents[key_axis]));
    for (std::string suffix; const auto& [queries, keys] : attention.scores) {
      print_operand("q" + suffix, queries);
      print_operand("k" + suffix, keys);
      suffix = "2";
    }
    print_operand("v", attention.values);
    print_logit();
    print_epilogue(code, kernel, 2);
  }

  void print_masks() {
    code.line("static constexpr bool favours_late_queries = {};",
              std::ranges::any_of(masks_, &lir::Mask::favours_late_queries));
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
    if (is_indexed(operand)) code.line("if (key < 0 || key >= keys()) return b{};", operand.access.buffer);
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

Schedule schedule_few_queries(const Kernel& kernel) {
  AttentionPrinter printer(kernel, "few_queries");
  const auto& attention = kernel.as<Attention>();
  printer.code.line("static constexpr bool is_indexed = {};",
                    is_indexed(attention.scores.front().keys) || is_indexed(attention.values));
  printer.code.line("static constexpr int query_count = {};", kernel.extents[query_axis]);
  close_problem(printer.code, kernel, few_queries_threads, 1, "attention(problem);");
  // A part for each warp, and for each block of the cluster.
  return {printer.code.text(), kernel.extents[head_axis], few_queries_threads,
          width_of(kernel, query_axis) * 16 * (width_of(kernel, value_width_axis) + 4) * 4};
}

Schedule schedule_blocks(const Kernel& kernel) {
  AttentionPrinter printer(kernel, "attention");
  Code& code = printer.code;
  code.line("static constexpr Weighing weighing = Weighing({});", static_cast<int>(kernel.as<Attention>().weighing));
  code.line("static constexpr bool values_are_keys = {};", values_are_keys(kernel));
  printer.print_masks();

  const auto panels = [&](int axis) { return (width_of(kernel, axis) + 63) / 64; };
  const int value_panels = kernel.as<Attention>().weighing == ir::Weighing::statistics ? 0 : panels(value_width_axis);
  // For the scores and the result.
  const int registers = 32 * (static_cast<int>(kernel.as<Attention>().scores.size()) + value_panels) + spare_registers;
  close_problem(code, kernel, block_threads, std::max(65536 / block_threads / registers, 1), "attention(problem);");
  return {
      code.text(), kernel.extents[head_axis] * sym::ceil_div(kernel.extents[query_axis], block_rows), block_threads,
      (3 * (panels(key_width_axis) + panels(second_width_axis)) + (values_are_keys(kernel) ? 0 : 2 * value_panels)) *
          panel_bytes};
}

}  // namespace

bool splits_keys(const Kernel& kernel) {
  const Int queries = kernel.extents[query_axis].constant().value_or(0);
  return kernel.as<Attention>().weighing == ir::Weighing::softmax && queries > 0 && queries <= max_few_queries &&
         kernel.extents[value_width_axis] == kernel.extents[key_width_axis];
}

Schedule schedule_attention(const Kernel& kernel) {
  return splits_keys(kernel) ? schedule_few_queries(kernel) : schedule_blocks(kernel);
}

}  // namespace ferrule::cuda
