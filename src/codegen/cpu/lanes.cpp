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

}  // namespace ferrule::cpu
