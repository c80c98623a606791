#include "import/onnx/knowledge.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "interpreter/interpreter.hpp"
#include "ops/ops.hpp"

namespace ferrule::onnx {
namespace {

using namespace ir;
using Ratio = Knowledge::Ratio;
using Ratios = Knowledge::Ratios;

// Enough for any list of sizes, pads or axes.
constexpr Int max_elements = 64;
// What takes a larger tensor to compute is left to compiled code: the interpreter would need seconds.
constexpr Int max_interpreted_elements = Int{1} << 20;
// A size times a fraction with this denominator is still exact in f32.
constexpr Int max_denominator = 256;

bool is_small(Value value) { return value->elements().constant().value_or(max_elements + 1) <= max_elements; }

Expr truncating_div(Expr a, Expr divisor) {
  return sym::floor_div(sym::max(a, 0), divisor) - sym::floor_div(sym::max(-a, 0), divisor);
}

/// 1 where `e` is not 0. Sizes are never negative, and comparisons with -1 rely on that.
Expr is_nonzero(Expr e) { return sym::min(sym::max(e, -e), 1); }

bool is_tame(Expr e) {
  return sym::complexity(e) < 64 && e.terms().size() < 16 &&
         std::ranges::all_of(
             e.terms(),
             [](const sym::Term& term) {
               return term.coefficient > -(Int{1} << 30) && term.coefficient < Int{1} << 30 && term.factors.size() < 8;
             });
}

std::optional<Expr> apply_to_integers(Scalar op, bool is_flag, Expr a, Expr b) {
  switch (op) {
    case Scalar::neg: return -a;
    case Scalar::abs: return sym::max(a, -a);
    case Scalar::add: return a + b;
    case Scalar::sub: return a - b;
    case Scalar::mul: return a * b;
    case Scalar::min: return sym::min(a, b);
    case Scalar::max: return sym::max(a, b);
    case Scalar::div: return sym::known_nonnegative(b) ? std::optional(truncating_div(a, b)) : std::nullopt;
    case Scalar::rem:
      if (!sym::known_nonnegative(b)) return std::nullopt;
      return sym::mod(sym::max(a, 0), b) - sym::mod(sym::max(-a, 0), b);
    case Scalar::eq: return 1 - is_nonzero(a - b);
    case Scalar::ne: return is_nonzero(a - b);
    case Scalar::lt: return sym::clamp(b - a, 0, 1);
    case Scalar::le: return sym::clamp(b - a + 1, 0, 1);
    case Scalar::bit_not: return is_flag ? std::optional(1 - a) : std::nullopt;
    case Scalar::bit_and: return is_flag ? std::optional(sym::min(a, b)) : std::nullopt;
    case Scalar::bit_or: return is_flag ? std::optional(sym::max(a, b)) : std::nullopt;
    case Scalar::bit_xor: return is_flag ? std::optional(is_nonzero(a - b)) : std::nullopt;
    default: return std::nullopt;
  }
}

/// Only what floats compute exactly, and one last division before rounding to an integer.
std::optional<Ratio> apply_to_reals(Scalar op, Ratio a, Ratio b) {
  if (op == Scalar::floor) return Ratio{sym::floor_div(a.numerator, a.denominator)};
  if (op == Scalar::ceil) return Ratio{sym::ceil_div(a.numerator, a.denominator)};
  const Int denominator = a.denominator * b.denominator;
  if (!std::has_single_bit(static_cast<std::uint64_t>(denominator)) || denominator > max_denominator)
    return std::nullopt;
  const Expr left = a.numerator * b.denominator;
  const Expr right = b.numerator * a.denominator;
  if (op == Scalar::mul) return Ratio{a.numerator * b.numerator, denominator};
  if (op == Scalar::div) {
    const Int divisor = right.constant().value_or(0);
    return divisor > 0 && divisor < 1 << 16 ? std::optional(Ratio{left, divisor}) : std::nullopt;
  }
  const auto result = op == Scalar::rem ? std::nullopt : apply_to_integers(op, false, left, right);
  if (!result) return std::nullopt;
  return Ratio{*result, is_comparison(op) ? 1 : denominator};
}

std::optional<Ratio> apply(Scalar op, DType from, DType to, const Ratios& operands) {
  const Ratio& a = operands.front();
  const Ratio& b = operands.back();
  const auto holds_sizes = [](DType dtype) {
    return dtype == DType::boolean || (bits_of(dtype) >= 32 && !is_unsigned_integer(dtype));
  };
  if (!holds_sizes(from) || !holds_sizes(to)) return std::nullopt;
  if (op == Scalar::select && a.numerator.constant()) return a.numerator == 0 ? b : operands[1];
  if (op == Scalar::cast && to == DType::i64 && a.denominator == 1) return a;
  if (!std::ranges::all_of(operands, is_tame, &Ratio::numerator)) return std::nullopt;
  if (op == Scalar::select) {
    if (operands[1].denominator != b.denominator) return std::nullopt;
    return Ratio{b.numerator + a.numerator * (operands[1].numerator - b.numerator), b.denominator};
  }
  if (op == Scalar::cast) {
    if (to == DType::boolean) return Ratio{is_nonzero(a.numerator)};
    return is_float(to) || a.denominator == 1 ? a : Ratio{truncating_div(a.numerator, a.denominator)};
  }
  if (is_float(from)) return apply_to_reals(op, a, b);
  const auto result = apply_to_integers(op, from == DType::boolean, a.numerator, b.numerator);
  return result ? std::optional(Ratio{*result}) : std::nullopt;
}

std::optional<Ratio> ratio_of(Number number, DType dtype) {
  if (!is_float(dtype)) return Ratio{number.integer};
  for (Int denominator = 1; denominator <= max_denominator && std::abs(number.real) < 0x1p24; denominator *= 2) {
    const double scaled = number.real * static_cast<double>(denominator);
    if (scaled == std::floor(scaled)) return Ratio{static_cast<Int>(scaled), denominator};
  }
  return std::nullopt;
}

/// Visits the unvisited values under `root`, operands first, without recursion.
template <class IsDone, class Enters, class Visit>
void visit_operands_first(Value root, IsDone is_done, Enters enters, Visit visit) {
  for (Values pending{root}; !pending.empty();) {
    const Value next = pending.back();
    const auto missing = enters(next) ? std::ranges::find_if_not(next->inputs, is_done) : next->inputs.end();
    if (missing != next->inputs.end()) {
      pending.push_back(*missing);
      continue;
    }
    pending.pop_back();
    if (!is_done(next)) visit(next);
  }
}

Tensor evaluate_any(const Node& node, const std::vector<Tensor>& operands) {
  if (!node.op->decompose) return evaluate(node, operands);
  Builder b;
  Values inputs;
  for (const Tensor& operand : operands) inputs.push_back(constant(b, operand));
  b.declare_output("value", b.add(*node.op, inputs, node.attributes));
  return interpret(b.graph(), {}).front();
}

}  // namespace

std::optional<Tensor> Knowledge::tensor(Value value) {
  if (!value->is_static()) return std::nullopt;
  const auto is_done = [&](Value node) { return tensors_.contains(node); };
  try {
    visit_operands_first(value, is_done, std::not_fn(is_done), [&](Value node) {
      std::vector<Tensor> operands;
      for (const Value input : node->inputs) {
        if (tensors_.at(input)) operands.push_back(*tensors_.at(input));
      }
      const bool is_cheap = node->is(op::constant) || node->elements().range().high <= max_interpreted_elements;
      const bool is_known = is_cheap && operands.size() == node->inputs.size();
      tensors_[node] = is_known ? std::optional(evaluate_any(*node, operands)) : std::nullopt;
    });
  } catch (const InputError& error) {
    fail("{}", error.what());
  }
  return tensors_.at(value);
}

std::optional<Ratios> Knowledge::derive(const Node& node) {
  if (node.uses_inputs || !is_small(&node)) return std::nullopt;
  const Int count = *node.elements().constant();
  Ratios result;
  if (const auto known = tensor(&node)) {
    for (Int i = 0; i < count; ++i) {
      const auto ratio = ratio_of(element(*known, i), node.dtype());
      if (!ratio) return std::nullopt;
      result.push_back(*ratio);
    }
    return result;
  }
  if (node.is_static()) return std::nullopt;
  std::vector<Ratios> operands;
  for (const Value input : node.inputs) {
    const auto& known = ratios_.at(input);
    if (!known) return std::nullopt;
    operands.push_back(*known);
  }

  const auto element_at = [&](Int offset) -> std::optional<Ratio> {
    Exprs position = unflatten(offset, node.shape());
    if (node.is(op::index)) return Ratio{sym::substitute(node.get<Exprs>("value").front(), sym::at(position))};
    if (node.is(op::contiguous)) return operands[0][offset];
    if (node.is(op::map)) {
      Ratios arguments;
      for (const Ratios& operand : operands) arguments.push_back(operand[offset]);
      return apply(node.get<Scalar>("op"), node.inputs.back()->dtype(), node.dtype(), arguments);
    }
    if (node.is(op::reduce)) {
      const Int width = std::ssize(operands[0]) / count;
      std::optional<Ratio> total = width > 0 ? std::optional(operands[0][offset * width]) : std::nullopt;
      for (Int i = 1; i < width && total; ++i) {
        total = apply(node.get<Scalar>("op"), node.dtype(), node.dtype(), {*total, operands[0][offset * width + i]});
      }
      return total;
    }
    std::size_t piece = 0;
    if (node.is(op::concat)) {
      const Int axis = node.get<Int>("axis");
      for (; sym::known_at_most(node.input(piece)->extent(axis), position[axis]); ++piece) {
        position[axis] += -node.input(piece)->extent(axis);
      }
    } else if (node.is(op::gather) || (node.is(op::view) && node.get<Exprs>("guards").empty())) {
      const Exprs here = position;
      position = sym::substitute(node.get<Exprs>("index"), [&](const sym::Atom& leaf) -> std::optional<Expr> {
        if (leaf.kind != sym::Atom::Kind::variable) return sym::at(here)(leaf);
        const Expr at = operands[1 + leaf.number][offset].numerator;
        return at.range().high < 0 ? at + leaf.extent() : at;
      });
    } else {
      return std::nullopt;
    }
    const Int source = flatten(position, node.input(piece)->shape()).constant().value_or(-1);
    return source >= 0 && source < std::ssize(operands[piece]) ? std::optional(operands[piece][source]) : std::nullopt;
  };
  for (Int offset = 0; offset < count; ++offset) {
    const auto ratio = element_at(offset);
    if (!ratio) return std::nullopt;
    result.push_back(*ratio);
  }
  return result;
}

const std::optional<Ratios>& Knowledge::ratios(Value value) {
  const auto is_done = [&](Value node) { return ratios_.contains(node); };
  const auto enters = [&](Value node) {
    return !is_done(node) && node->uses_symbols && !node->uses_inputs && is_small(node);
  };
  visit_operands_first(value, is_done, enters, [&](Value node) { ratios_[node] = derive(*node); });
  return ratios_.at(value);
}

std::optional<Exprs> Knowledge::integers(Value value) {
  if (is_float(value->dtype()) || value->uses_inputs) return std::nullopt;
  Exprs list;
  if (const auto known = tensor(value)) {
    for (Int i = 0; i < known->size(); ++i) list.push_back(element(*known, i).integer);
    return list;
  }
  const auto& known = ratios(value);
  if (!known) return std::nullopt;
  for (const Ratio& ratio : *known) list.push_back(ratio.numerator);
  return list;
}

Value Knowledge::canonical(Builder& b, Value value) {
  kept_graphs_.emplace(b.graph().storage.get(), b.graph().storage);
  if (value->is_static() || !is_small(value)) return value;
  const auto list = integers(value);
  if (!list) return value;
  if (const auto numbers = fixed_sizes(*list)) {
    const Tensor known(value->dtype(), *fixed_sizes(value->shape()));
    for (Int i = 0; i < known.size(); ++i) store_element(known.dtype(), known.data(), i, {.integer = (*numbers)[i]});
    return constant(b, known);
  }
  Values pieces;
  for (const Expr& e : *list) pieces.push_back(index(b, {1}, e));
  return cast(b, reshape(b, concat(b, pieces, 0), value->shape()), value->dtype());
}

}  // namespace ferrule::onnx
