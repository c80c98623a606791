#include "import/stablehlo/known.hpp"

#include <set>

#include "ops/arithmetic.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

// Formulas of sizes are short. Giving up on a long one is safe: it is then computed in each run.
constexpr int max_depth = 200;
constexpr int max_steps = 2000;
constexpr std::size_t max_terms = 32;
constexpr Int max_coefficient = Int{1} << 31;
constexpr Int max_offset = Int{1} << 24;

using Known = std::optional<Expr>;

/// Integer arithmetic on expressions. A flag is 0 or 1.
class Arithmetic {
 public:
  /// JAX asserts that each of its sizes is at least 1, and its own formulas rely on that.
  explicit Arithmetic(const Builder& b) {
    for (const Requirement& requirement : b.graph().requirements) {
      const auto leaves = requirement.nonnegative.leaves();
      if (leaves.size() == 1 && requirement.nonnegative == sym::min(Expr::of(leaves.front()), 1) - 1)
        positive_sizes_.insert(leaves.front());
    }
  }

  Known combined(Scalar op, DType dtype, const Exprs& operands) const {
    const Expr x = operands.front();
    const Expr y = operands.back();
    const bool is_flag = dtype == DType::boolean;
    switch (op) {
      case Scalar::cast: return is_flag ? is_nonzero(x) : x;
      case Scalar::neg: return -x;
      case Scalar::abs: return larger(x, -x);
      case Scalar::add: return x + y;
      case Scalar::sub: return x - y;
      case Scalar::mul: return x * y;
      case Scalar::div: return truncated(sym::floor_div, x, y);
      case Scalar::rem: return truncated(sym::mod, x, y);
      case Scalar::min: return smaller(x, y);
      case Scalar::max: return larger(x, y);
      case Scalar::eq: return 1 - is_nonzero(x - y);
      case Scalar::ne: return is_nonzero(x - y);
      case Scalar::lt: return is_positive(y - x);
      case Scalar::le: return is_positive(y - x + 1);
      case Scalar::bit_not: return is_flag ? Known(1 - x) : std::nullopt;
      case Scalar::bit_and: return is_flag ? Known(sym::min(x, y)) : std::nullopt;
      case Scalar::bit_or: return is_flag ? Known(sym::max(x, y)) : std::nullopt;
      case Scalar::select: return y + x * (operands[1] - y);
      default: return std::nullopt;
    }
  }

 private:
  bool is_nonnegative(Expr e) const {
    const auto from_one = [&](const sym::Atom& leaf) {
      return positive_sizes_.contains(&leaf) ? Known(Expr::of(&leaf) + 1) : std::nullopt;
    };
    return sym::known_nonnegative(e) || sym::known_nonnegative(sym::substitute(e, from_one));
  }
  Expr larger(Expr x, Expr y) const {
    if (is_nonnegative(x - y)) return x;
    return is_nonnegative(y - x) ? y : sym::max(x, y);
  }
  Expr smaller(Expr x, Expr y) const {
    if (is_nonnegative(x - y)) return y;
    return is_nonnegative(y - x) ? x : sym::min(x, y);
  }
  Expr is_positive(Expr e) const { return smaller(larger(e, 0), 1); }
  Expr is_nonzero(Expr e) const { return is_positive(larger(e, -e)); }

  /// A quotient or a remainder that rounds towards zero, from the one that rounds down.
  Known truncated(Expr (*floored)(Expr, Expr), Expr x, Expr divisor) const {
    if (!is_nonnegative(divisor - 1)) return std::nullopt;
    return floored(larger(x, 0), divisor) - floored(larger(-x, 0), divisor);
  }

  std::set<const sym::Atom*> positive_sizes_;
};

/// Whether the type's own arithmetic gives this value, and has not wrapped. A size is taken to fit in 32 bits, as JAX
/// takes it to, and so is a position within a few sizes. Any other number might be a hash, which is meant to wrap.
bool fits(Expr e, DType dtype, bool is_size) {
  constexpr Int few = 4;
  const auto is_modest = [](const sym::Term& term) {
    return term.coefficient >= -max_coefficient && term.coefficient <= max_coefficient && term.factors.size() <= 8;
  };
  if (e.terms().size() > max_terms || !std::ranges::all_of(e.terms(), is_modest)) return false;
  const Int highest = dtype == DType::u64 ? max_coefficient : highest_of(dtype).integer;
  if (dtype == DType::boolean || (e.range().low >= lowest_of(dtype).integer && e.range().high <= highest)) return true;
  const auto is_small = [](const sym::Term& term) {
    return std::abs(term.coefficient) <= (term.factors.empty() ? max_offset : few) && term.factors.size() <= 1;
  };
  return (dtype == DType::i32 || dtype == DType::i64) && !e.constant() &&
         (is_size || (std::ssize(e.terms()) <= few && std::ranges::all_of(e.terms(), is_small)));
}

class Reader {
 public:
  Reader(Builder& b, bool reads_size) : b_(b), arithmetic_(b), reads_size_(reads_size) {}

  Known read(Value x, const Exprs& position, int depth) {
    if (x->uses_inputs || is_float(x->dtype()) || depth > max_depth) return std::nullopt;
    const auto [first, last] = seen_.equal_range(x);
    for (auto entry = first; entry != last; ++entry) {
      if (entry->second.first == position) return entry->second.second;
    }
    if (seen_.size() > max_steps) return std::nullopt;
    Known found = compute(x, position, depth + 1);
    if (found && !fits(*found, x->dtype(), reads_size_)) found.reset();
    seen_.emplace(x, std::pair(position, found));
    return found;
  }

 private:
  Known compute(Value x, const Exprs& position, int depth) {
    if (const auto number = uniform_value(x)) return number->integer;
    if (x->is(op::index)) return sym::substitute(x->get<Exprs>("value").front(), sym::at(position));
    if (x->is(op::constant)) {
      const auto offset = flatten(position, x->shape()).constant();
      const Tensor& tensor = x->get<Tensor>("value");
      return offset && *offset >= 0 && *offset < tensor.size() ? Known(element(tensor, *offset).integer) : std::nullopt;
    }
    if (x->is(op::view) && view_of(x).guards.empty())
      return read(x->input(0), sym::substitute(view_of(x).index, sym::at(position)), depth);
    if (x->is(op::concat)) return read_piece(x, position, depth);
    if (!x->is(op::map)) return std::nullopt;

    if (const Value quotient = rounded_down_quotient(x)) {
      const Known dividend = read(quotient->input(0), position, depth);
      if (dividend) return sym::floor_div(*dividend, uniform_value(quotient->input(1))->integer);
    }
    Exprs operands;
    for (const Value input : x->inputs) {
      const Known operand = read(input, position, depth);
      if (!operand) return std::nullopt;
      operands.push_back(*operand);
    }
    return arithmetic_.combined(x->get<Scalar>("op"), x->dtype(), operands);
  }

  Known read_piece(Value whole, Exprs position, int depth) {
    Expr& along = position[whole->get<Int>("axis")];
    for (const Value piece : whole->inputs) {
      const Expr length = piece->extent(whole->get<Int>("axis"));
      if (!sym::known_nonnegative(along)) break;
      if (sym::known_at_most(along, length - 1)) return read(piece, position, depth);
      along += -length;
    }
    return std::nullopt;
  }

  /// JAX spells `a // n` as a division towards zero and a correction. Read step by step, that would not simplify to the
  /// size that a convolution finds for its own result. Gives the division, if `x` is that for a positive number `n`.
  Value rounded_down_quotient(Value x) {
    if (!is_map(x, Scalar::select) || !is_map(x->input(2), Scalar::div)) return nullptr;
    const Value quotient = x->input(2);
    const Value a = quotient->input(0);
    const Value divisor = quotient->input(1);
    const Int n = uniform_value(divisor).value_or(Number{}).integer;
    if (n < 1 || n > max_coefficient) return nullptr;
    const Value is_inexact = differ(b_, map(b_, Scalar::rem, {a, divisor}), 0);
    const Value expected = where(b_, both(b_, differ(b_, sign(b_, a), 1), is_inexact), sub(b_, quotient, 1), quotient);
    return expected == b_.local(x) ? quotient : nullptr;
  }

  Builder& b_;
  Arithmetic arithmetic_;
  bool reads_size_;
  std::multimap<Value, std::pair<Exprs, Known>> seen_;
};

std::optional<Number> known_number(Value x, std::map<Value, Number>& seen, int depth) {
  if (const auto number = uniform_value(x)) return number;
  if (seen.contains(x)) return seen[x];
  if (!x->is(op::map) || depth > max_depth) return std::nullopt;
  std::vector<Number> operands;
  for (const Value input : x->inputs) {
    const auto operand = known_number(input, seen, depth + 1);
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  return seen[x] = evaluate(x->get<Scalar>("op"), x->inputs.back()->dtype(), x->dtype(), operands);
}

}  // namespace

std::optional<Expr> known_element(Builder& b, Value x, const Exprs& position) {
  return Reader(b, false).read(x, position, 0);
}

std::optional<Expr> known_size(Builder& b, Value x, const Exprs& position) {
  return Reader(b, true).read(x, position, 0);
}

Value folded(Builder& b, Value x) {
  std::map<Value, Number> seen;
  const auto number = x->uses_inputs ? std::nullopt : known_number(x, seen, 0);
  return number ? broadcast_to(b, constant(b, scalar_tensor(x->dtype(), *number)), x->shape()) : x;
}

}  // namespace ferrule::stablehlo
