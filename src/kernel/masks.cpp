#include "kernel/masks.hpp"

#include <algorithm>
#include <cmath>

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;
using Known = std::optional<double>;

constexpr double lowest = -std::numeric_limits<double>::infinity();

/// How much each integer grows with one step along `axis`, where that is the same at every step.
std::vector<std::optional<Int>> slopes_along(const Kernel& kernel, int axis) {
  const Expr along = kernel.coordinate(axis);
  const std::vector<bool> varies = varies_with(kernel, {&along, 1});
  std::vector<std::optional<Int>> slopes;
  for (const Instruction& instruction : kernel.body) {
    const auto slope_of = [&](int operand) { return slopes[instruction.operands[operand]]; };
    const bool is_sum =
        instruction.kind == Kind::scalar && (instruction.op == Scalar::add || instruction.op == Scalar::sub);
    std::optional<Int> slope;
    if (!varies[slopes.size()]) {
      slope = 0;
    } else if (instruction.kind == Kind::index && instruction.dependencies().empty()) {
      if (const auto stride = sym::stride_along(instruction.access.offset, along)) slope = stride->constant();
    } else if (is_sum && instruction.dtype == DType::i64 && slope_of(0) && slope_of(1)) {
      slope = *slope_of(0) + (instruction.op == Scalar::add ? *slope_of(1) : -*slope_of(1));
    }
    slopes.push_back(slope);
  }
  return slopes;
}

/// Follows truth values, zeros and minus infinity, taking the unknown operands to be finite.
Known follow(const Instruction& instruction, const std::vector<Known>& known) {
  if (instruction.kind == Kind::constant) return to_double(instruction.number, instruction.dtype);
  if (instruction.kind != Kind::scalar) return std::nullopt;
  const Known a = known[instruction.operands.front()];
  const Known b = known[instruction.operands.back()];
  const auto if_so = [](bool holds, double value) { return holds ? Known(value) : std::nullopt; };
  const bool is_flag = instruction.dtype == DType::boolean;
  switch (instruction.op) {
    case Scalar::select: {
      const Known chosen = known[instruction.operands[1]];
      return a ? (*a != 0 ? chosen : b) : chosen == b ? b : std::nullopt;
    }
    case Scalar::cast: return a == 0 || a == 1 || (a == lowest && is_float(instruction.dtype)) ? a : std::nullopt;
    case Scalar::bit_not: return if_so(is_flag && a, a == 0);
    case Scalar::bit_and: return is_flag && a == 1 ? b : if_so(a == 0 || b == 0, 0);
    case Scalar::bit_or: return if_so(is_flag && (a == 1 || b == 1), 1);
    case Scalar::eq: return if_so(a == 0 && b == 0, 1);
    case Scalar::add: return if_so(a == lowest || b == lowest, lowest);
    case Scalar::sub: return if_so(a == lowest, lowest);
    case Scalar::mul: return a == 0 || b == 0 ? 0 : if_so((a == lowest && b > 0) || (b == lowest && a > 0), lowest);
    case Scalar::div: return a == 0 ? 0 : if_so(a == lowest && b > 0, lowest);
    case Scalar::exp: return if_so(a == lowest, 0);
    default: return std::nullopt;
  }
}

bool hides(const Kernel& kernel, int test, bool outcome) {
  std::vector<Known> known;
  for (const Instruction& instruction : kernel.body)
    known.push_back(std::ssize(known) == test ? Known(outcome) : follow(instruction, known));
  return known[kernel.logit()] == (kernel.as<Attention>().weighing == ir::Weighing::as_given ? 0 : lowest);
}

}  // namespace

std::vector<Mask> masks_of(const Kernel& attention) {
  const std::array slopes{slopes_along(attention, Attention::query_axis), slopes_along(attention, Attention::key_axis)};
  std::vector<Mask> masks;
  for (int id = 0; id < attention.logit(); ++id) {
    const Instruction& test = attention.body[id];
    if (test.kind != Kind::scalar || (test.op != Scalar::le && test.op != Scalar::lt)) continue;
    const int low = test.operands[0];
    const int high = test.operands[1];
    if (!std::ranges::all_of(slopes, [&](const auto& each) { return each[low] && each[high]; })) continue;
    const bool shows_if = hides(attention, id, false);
    if (!shows_if && !hides(attention, id, true)) continue;
    const auto favours_late = [&](const auto& each) { return (*each[high] > *each[low]) == shows_if; };
    masks.push_back({id, shows_if, favours_late(slopes[0]), favours_late(slopes[1])});
  }
  return masks;
}

bool only_scales_where_shown(const Kernel& attention, std::span<const Mask> masks) {
  const std::array position{attention.coordinate(Attention::query_axis), attention.coordinate(Attention::key_axis)};
  const std::vector<bool> varies = varies_with(attention, position);
  std::vector<Known> known;
  std::vector<bool> is_scaled;
  for (const Instruction& instruction : attention.body) {
    const bool is_scalar = instruction.kind == Kind::scalar;
    // Arithmetic on what is not known could give NaN.
    const bool is_sure = !is_scalar || instruction.dtype == DType::boolean || instruction.op == Scalar::select;
    const auto mask = std::ranges::find(masks, std::ssize(known), &Mask::test);
    known.push_back(mask != masks.end() ? Known(mask->shows_if) : is_sure ? follow(instruction, known) : std::nullopt);
    is_scaled.push_back(instruction.kind == Kind::score);
    if (!is_scalar) continue;
    const int a = instruction.operands.front();
    const int b = instruction.operands.back();
    switch (instruction.op) {
      case Scalar::mul: is_scaled.back() = (is_scaled[a] && !varies[b]) || (is_scaled[b] && !varies[a]); break;
      case Scalar::div: is_scaled.back() = is_scaled[a] && !varies[b]; break;
      case Scalar::add: is_scaled.back() = (is_scaled[a] && known[b] == 0) || (is_scaled[b] && known[a] == 0); break;
      case Scalar::select:
        is_scaled.back() = known[a] && is_scaled[*known[a] != 0 ? instruction.operands[1] : b];
        break;
      case Scalar::cast: is_scaled.back() = is_scaled[a] && instruction.dtype == DType::f32; break;
      default: break;
    }
  }
  return is_scaled[attention.logit()];
}

}  // namespace ferrule::lir
