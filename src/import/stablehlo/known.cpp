#include "import/stablehlo/known.hpp"

#include "ops/arithmetic.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

// Formulas of sizes are short. Giving up on a long one is safe: it is then computed in each run.
constexpr int max_depth = 200;
constexpr int max_steps = 2000;
constexpr std::size_t max_terms = 32;
constexpr Int max_coefficient = Int{1} << 31;

using Known = std::optional<Expr>;

// A flag is 0 or 1.
Expr is_positive(Expr e) { return sym::clamp(e, 0, 1); }
Expr is_nonzero(Expr e) { return is_positive(sym::max(e, -e)); }

Known truncated_quotient(Expr a, Expr divisor) {
  if (!sym::known_nonnegative(divisor)) return std::nullopt;
  return sym::floor_div(sym::max(a, 0), divisor) - sym::floor_div(sym::max(-a, 0), divisor);
}

Known combined(Scalar op, DType dtype, const Exprs& operands) {
  const Expr x = operands.front();
  const Expr y = operands.back();
  const bool is_flag = dtype == DType::boolean;
  switch (op) {
    case Scalar::cast: return is_flag ? is_nonzero(x) : x;
    case Scalar::neg: return -x;
    case Scalar::abs: return sym::max(x, -x);
    case Scalar::add: return x + y;
    case Scalar::sub: return x - y;
    case Scalar::mul: return x * y;
    case Scalar::div: return truncated_quotient(x, y);
    case Scalar::rem:
      if (!sym::known_nonnegative(y - 1)) return std::nullopt;
      return sym::mod(sym::max(x, 0), y) - sym::mod(sym::max(-x, 0), y);
    case Scalar::min: return sym::min(x, y);
    case Scalar::max: return sym::max(x, y);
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

/// Whether the type's arithmetic gives this value, and has not wrapped. Sizes are taken to fit in 32 bits, as JAX does.
bool fits(Expr e, DType dtype) {
  const auto is_modest = [](const sym::Term& term) {
    return term.coefficient >= -max_coefficient && term.coefficient <= max_coefficient && term.factors.size() <= 8;
  };
  if (e.terms().size() > max_terms || !std::ranges::all_of(e.terms(), is_modest)) return false;
  const auto is_size = [](const sym::Atom* leaf) { return leaf->kind == sym::Atom::Kind::symbol; };
  const bool holds_sizes = dtype == DType::i32 || dtype == DType::i64 || dtype == DType::boolean;
  if (holds_sizes && std::ranges::any_of(e.leaves(), is_size)) return true;
  const Int highest = dtype == DType::u64 ? max_coefficient : highest_of(dtype).integer;
  return e.range().low >= lowest_of(dtype).integer && e.range().high <= highest;
}

class Reader {
 public:
  explicit Reader(Builder& b) : b_(b) {}

  Known read(Value x, const Exprs& position, int depth) {
    if (x->uses_inputs || is_float(x->dtype()) || depth > max_depth) return std::nullopt;
    const auto [first, last] = seen_.equal_range(x);
    for (auto entry = first; entry != last; ++entry) {
      if (entry->second.first == position) return entry->second.second;
    }
    if (seen_.size() > max_steps) return std::nullopt;
    Known found = compute(x, position, depth + 1);
    if (found && !fits(*found, x->dtype())) found.reset();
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
    return combined(x->get<Scalar>("op"), x->dtype(), operands);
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

std::optional<Expr> known_element(Builder& b, Value x, const Exprs& position) { return Reader(b).read(x, position, 0); }

Value folded(Builder& b, Value x) {
  std::map<Value, Number> seen;
  const auto number = x->uses_inputs ? std::nullopt : known_number(x, seen, 0);
  return number ? broadcast_to(b, constant(b, scalar_tensor(x->dtype(), *number)), x->shape()) : x;
}

bool is_number(Value x, double number) {
  const auto known = uniform_value(x);
  return known && to_double(*known, x->dtype()) == number;
}

}  // namespace ferrule::stablehlo
