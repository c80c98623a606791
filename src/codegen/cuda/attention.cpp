// Describes attention, or one of the products of its gradient, to a skeleton.
#include <algorithm>

#include "codegen/cuda/choices.hpp"
#include "codegen/cuda/schedules.hpp"
#include "kernel/masks.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction;
using lir::Kernel;

// These repeat the skeletons' constants.
constexpr int few_queries_threads = 256;
constexpr int block_threads = 128;
constexpr int block_rows = 64;
constexpr int panel_bytes = 64 * stage_row_bytes;
// For addresses and logits. With more, fewer blocks share a core, and with fewer they spill.
constexpr int spare_registers = 56;

constexpr std::array stream_names{"q", "k", "v", "q2", "k2"};

int width_of(const Kernel& kernel, int axis) {
  return axis < kernel.axes() ? static_cast<int>(*kernel.extents[axis].constant()) : 0;
}

/// As in the gradients of queries and of keys.
bool values_are_keys(const Kernel& kernel) {
  const lir::Access& keys = kernel.streams[1];
  const lir::Access& values = kernel.streams[2];
  return keys.buffer == values.buffer && kernel.extents[2] == kernel.extents[4] &&
         keys.offset - kernel.coordinate(4) == values.offset - kernel.coordinate(2);
}

class AttentionPrinter {
 public:
  AttentionPrinter(const Kernel& kernel, std::string_view skeleton)
      : kernel_(kernel), body_(lir::vectorize(kernel, std::nullopt, 1)), masks_(lir::masks_of(kernel)) {
    code.line("#include \"{}.cuh\"", skeleton);
    open_problem(code, kernel, 2);
    code.line("using Element = {};", memory_type(kernel.buffers[kernel.streams[0].buffer]));
    code.line("static constexpr int key_width = {}, value_width = {}, second_width = {};", width_of(kernel, 4),
              width_of(kernel, 2), width_of(kernel, 5));
    code.line("static DEVICE bool is_zeroed(f32 total) {{ return {}; }}",
              std::array{"false", "total == 0", "!(total > 0)"}.at(static_cast<int>(kernel.zeroing)));
    BodyPrinter printer = at("query", "key");
    code.line("DEVICE int queries() const {{ return {}; }}", printer.index(kernel.extents[1]));
    code.line("DEVICE int keys() const {{ return {}; }}", printer.index(kernel.extents[3]));
    for (std::size_t i = 0; i < kernel.streams.size(); ++i) {
      code.line("DEVICE auto {}(int head, int {}) const {{ return b{} + {}; }}", stream_names.at(i),
                i % 3 == 0 ? "query" : "key", kernel.streams[i].buffer, printer.index(kernel.streams[i].offset));
    }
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
    std::optional<BodyPrinter> printer(BodyPrinter(code, body_, 1));
    for (int axis = 0; axis < kernel_.axes(); ++axis) {
      const std::string name = axis == 0 ? "head" : axis == 1 ? query : axis == 3 ? key : "0";
      printer.emplace(printer->with(kernel_.coordinate(axis), name, true));
    }
    return *printer;
  }

  void print_logit() {
    code.add(
        "DEVICE f32 logit(int head, int query, int key, f32 score, f32 second = 0, bool is_shown = false) const {");
    BodyPrinter printer = at("query", "key");
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      if (kernel_.body[id].kind == Instruction::Kind::score)
        printer.set(id, kernel_.body[id].site == 0 ? "score" : "second");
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
  printer.code.line("static constexpr int query_count = {};", kernel.extents[1]);
  close_problem(printer.code, kernel, few_queries_threads, 1, "attention(problem);");
  // A part for each warp, and for each block of the cluster.
  return {printer.code.text(), kernel.extents[0], few_queries_threads,
          width_of(kernel, 1) * 16 * (width_of(kernel, 2) + 4) * 4};
}

Schedule schedule_blocks(const Kernel& kernel) {
  AttentionPrinter printer(kernel, "attention");
  Code& code = printer.code;
  code.line("static constexpr Weighing weighing = Weighing({});", static_cast<int>(kernel.weighing));
  code.line("static constexpr bool values_are_keys = {};", values_are_keys(kernel));
  printer.print_masks();

  const auto panels = [&](int axis) { return (width_of(kernel, axis) + 63) / 64; };
  const int value_panels = kernel.weighing == ir::Weighing::statistics ? 0 : panels(2);
  // For the scores and the result.
  const int registers = 32 * (kernel.axes() - 4 + value_panels) + spare_registers;
  close_problem(code, kernel, block_threads, std::max(65536 / block_threads / registers, 1), "attention(problem);");
  return {code.text(), kernel.extents[0] * sym::ceil_div(kernel.extents[1], block_rows), block_threads,
          (3 * (panels(4) + panels(5)) + (values_are_keys(kernel) ? 0 : 2 * value_panels)) * panel_bytes};
}

}  // namespace

Schedule schedule_attention(const Kernel& kernel) {
  return splits_keys(kernel) ? schedule_few_queries(kernel) : schedule_blocks(kernel);
}

}  // namespace ferrule::cuda
