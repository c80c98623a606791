#include "codegen/cpu/lanes.hpp"

#include <algorithm>
#include <set>

namespace ferrule::cpu {
namespace {

using AtomKind = sym::Atom::Kind;

constexpr std::size_t max_runs = 4;
constexpr std::size_t max_piece_numbers = 6;

bool has_varying_lookup(const lir::Vectorized& body, Expr e) { return body.varies_in(body.first_lane(e)); }

class Pieces {
 public:
  /// The distances from lane to lane that some piece may have, of those that are numbers.
  using Strides = std::set<Int>;

  explicit Pieces(const lir::Vectorized& body) : body_(body) {}

  Strides strides_of(Expr e) {
    Strides sums{0};
    for (const sym::Term& term : e.terms()) {
      if (!body_.varies_in(Expr::of(term))) continue;
      Strides next;
      for (const Int stride : strides_of(term)) {
        for (const Int sum : sums) next.insert(sum + stride);
      }
      sums = next;
    }
    return sums;
  }

  Exprs numbers;
  bool is_linear = true;

 private:
  Strides strides_of(const sym::Term& term) {
    const auto varies = [&](const sym::Atom* factor) { return body_.varies_in(Expr::of(factor)); };
    is_linear &= std::ranges::count_if(term.factors, varies) == 1;
    Strides scaled;
    for (const Int stride : strides_of(**std::ranges::find_if(term.factors, varies))) {
      const bool is_number = term.factors.size() == 1 && std::abs(stride) < INT32_MAX && term.coefficient < INT32_MAX &&
                             term.coefficient > -INT32_MAX;
      if (stride == 0 || is_number) scaled.insert(stride * term.coefficient);
    }
    return scaled;
  }

  Strides strides_of(const sym::Atom& atom) {
    if (&atom == body_.lane.atom()) return {1};
    is_linear &= atom.operands.size() == 2 && atom.kind != AtomKind::broadcast && numbers.size() < max_piece_numbers;
    if (!is_linear) return {};
    const Expr first = atom.operands[0];
    const Expr second = atom.operands[1];
    Strides strides = strides_of(first);
    if (atom.kind == AtomKind::min || atom.kind == AtomKind::max) {
      strides.merge(strides_of(second));
      add_number(sym::clamp(first - second, 0, 1));
      return strides;
    }
    is_linear &= !body_.varies_in(second);
    add_number(sym::floor_div(first, second));
    return atom.kind == AtomKind::mod ? strides : Strides{0};
  }

  void add_number(Expr number) {
    if (std::ranges::count(numbers, number) == 0) numbers.push_back(number);
  }

  const lir::Vectorized& body_;
};

/// The least value of `e` over all lanes and inner positions, if it is linear in them, and so least at a corner.
std::optional<Expr> least_in_group(const lir::Vectorized& body, Expr e) {
  if (std::ranges::any_of(e.leaves(), [](const sym::Atom* leaf) { return leaf->kind == AtomKind::variable; }))
    return std::nullopt;
  std::vector<std::pair<Expr, Expr>> last_of{{body.lane, body.lane.range().high}};
  for (int axis = body.kernel.outer_axes; axis < body.kernel.axes(); ++axis)
    last_of.emplace_back(body.kernel.coordinate(axis), body.kernel.extents[axis] - 1);
  for (const auto& [coordinate, last] : last_of) {
    if (!coordinate.atom()) continue;
    const auto stride = sym::stride_along(e, coordinate);
    if (!stride || !stride->constant()) return std::nullopt;
    e = sym::substitute(e, sym::replacing(coordinate, *stride->constant() < 0 ? last : 0));
  }
  return e;
}

}  // namespace

std::optional<LanePattern> pattern_of(const lir::Vectorized& body, Expr offset, int lanes) {
  if (lanes < 4 || has_varying_lookup(body, offset)) return std::nullopt;
  const auto at = [&](int lane) { return sym::substitute(offset, sym::replacing(body.lane, lane)); };
  // A run starts at its lowest element.
  const bool descends = (at(lanes - 1) - at(0)).constant().value_or(0) < 0;
  LanePattern pattern{.sources = std::vector<int>(lanes)};
  for (int i = 0; i < lanes; ++i) {
    const int lane = descends ? lanes - 1 - i : i;
    const Expr element = at(lane);
    const auto place_in = [&](Expr start) { return (element - start).constant().value_or(-1); };
    const auto holds = [&](Expr start) { return place_in(start) >= 0 && place_in(start) < lanes; };
    const auto run = std::ranges::find_if(pattern.starts, holds) - pattern.starts.begin();
    if (run == std::ssize(pattern.starts)) pattern.starts.push_back(element);
    if (pattern.starts.size() > std::min<std::size_t>(max_runs, lanes / 2)) return std::nullopt;
    pattern.sources[lane] = static_cast<int>(run * lanes + place_in(pattern.starts[run]));
  }
  return pattern;
}

std::optional<Exprs> piece_numbers(const lir::Vectorized& body, Expr offset) {
  if (has_varying_lookup(body, offset)) return std::nullopt;
  Pieces pieces(body);
  const bool may_be_contiguous = pieces.strides_of(offset).contains(1);
  return may_be_contiguous && pieces.is_linear ? std::optional(pieces.numbers) : std::nullopt;
}

std::optional<Interior> interior_of(const lir::Vectorized& body) {
  Interior interior{body};
  for (lir::Instruction& instruction : interior.body.kernel.body) {
    if (instruction.kind != lir::Instruction::Kind::load) continue;
    std::erase_if(instruction.access.guards, [&](Expr guard) {
      const auto least = body.varies_in(guard) ? least_in_group(body, guard) : std::nullopt;
      if (least && std::ranges::count(interior.guards, *least) == 0) interior.guards.push_back(*least);
      return least.has_value();
    });
  }
  const bool is_empty = std::ranges::any_of(interior.guards, [](Expr guard) { return guard.range().high < 0; });
  return interior.guards.empty() || is_empty ? std::nullopt : std::optional(std::move(interior));
}

}  // namespace ferrule::cpu
