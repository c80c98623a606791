// Greedy non-maximum suppression. A workgroup has one class of one image, and each thread one candidate at a time.
//
// A thread tests its candidate against the boxes kept so far. Then the first candidate that is still open is kept, and
// all test theirs against that one, until none is open.
#include "codegen/vulkan/algorithm.hpp"

namespace ferrule::vulkan {
namespace {

enum Operand : std::uint8_t { y1, x1, y2, x2, count_operand, limit_operand, threshold_operand };

// They treat NaN as the host does.
Value lesser(const Value& a, const Value& b) { return select(b < a, b, a); }
Value greater(const Value& a, const Value& b) { return select(a < b, b, a); }

struct Box {
  Value top, left, bottom, right;

  Value area() const { return (bottom - top) * (right - left); }
};

Value overlap(const Box& a, const Box& b) {
  const Value height = greater(lesser(a.bottom, b.bottom) - greater(a.top, b.top), 0);
  const Value shared = height * greater(lesser(a.right, b.right) - greater(a.left, b.left), 0);
  return select(shared > 0, operation(Scalar::div, DType::f32, DType::f32, {shared, a.area() + b.area() - shared}), 0);
}

}  // namespace

Schedule schedule_suppress(const lir::Kernel& kernel, const Settings& settings) {
  AlgorithmShader shader(kernel, settings);
  const Value classes = convert(shader.size(kernel.extents[1]), DType::u32);
  const auto operand = [&](Operand which, const Value& position) {
    return shader.operand(which, {shader.workgroup / classes, shader.workgroup % classes, position});
  };
  const auto box_at = [&](const Value& position) -> Box {
    const Value top = operand(y1, position), bottom = operand(y2, position);
    const Value left = operand(x1, position), right = operand(x2, position);
    return {lesser(top, bottom), lesser(left, right), select(bottom < top, top, bottom),
            select(right < left, left, right)};
  };
  const Value length = shader.row_length();
  const Value start = length * shader.workgroup;
  const Value count = min(operand(count_operand, 0), length);
  const Value limit = operand(limit_operand, 0);
  const Value threshold = operand(threshold_operand, 0);

  const Variable kept(shader.number(0, DType::i64));
  const Variable first(shader.number(0, DType::i64));
  const auto settle_candidates = [&] {
    const Value position = first.get() + shader.thread;
    const Box own = box_at(min(position, count - 1));
    const Variable is_open(position < count);
    const auto test_against = [&](const Value& other) {
      is_open.set(is_open.get() & (other != position) & !(overlap(own, box_at(other)) > threshold));
    };
    shader.loop(0, kept.get(), 1,
                [&](const Value& slot) { test_against(shader.result(start + slot, Sharing::workgroup)); });
    const Variable chosen(shader.thread);
    const auto can_choose = [&] {
      chosen.set(across_row(select(is_open.get(), shader.thread, max_threads), {max_threads},
                            combining_by(Scalar::min, DType::u32)));
      return (chosen.get() < max_threads) & (kept.get() < limit);
    };
    shader.loop_while(can_choose, [&] {
      shader.when(chosen.get() == shader.thread,
                  [&] { shader.set_result(start + kept.get(), {position}, Sharing::workgroup); });
      kept.set(kept.get() + 1);
      test_against(first.get() + chosen.get());
    });
    shader.barrier(Sharing::workgroup);
    first.set(first.get() + max_threads);
  };
  shader.loop_while([&] { return (first.get() < count) & (kept.get() < limit); }, settle_candidates);
  shader.loop(kept.get() + shader.thread, length, max_threads,
              [&](const Value& slot) { shader.set_result(start + slot, {shader.number(-1, DType::i64)}); });
  return shader.finish({.name = "suppress", .workgroups = kernel.extents[0] * kernel.extents[1]});
}

}  // namespace ferrule::vulkan
