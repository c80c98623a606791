// Gradients of views, concatenation, gathers and scatters.
//
// An element's cotangent is the sum over every position that read it. Scattering would do for any view, but one thread
// must do it. So a view's index is solved for its coordinates instead, which makes the gradient a view again: the
// coordinates that do not follow from the element read are summed over.
#include <algorithm>

#include "ops/rules.hpp"
#include "transforms/tape.hpp"

namespace ferrule::transforms {
namespace {

bool uses(const Exprs& list, Expr along) {
  return along != 0 && std::ranges::any_of(list, [&](Expr e) { return e.depends_on(along); });
}

/// A coordinate that `e` divides, and the divisor, where that also divides its extent.
std::optional<std::pair<int, Expr>> divided_coordinate(Expr e) {
  for (const sym::Term& term : e.terms()) {
    for (const sym::Atom* atom : term.factors) {
      if (atom->kind != sym::Atom::Kind::floor_div && atom->kind != sym::Atom::Kind::mod) continue;
      if (const auto inner = divided_coordinate(atom->operands[0])) return inner;
      for (const sym::Atom* leaf : atom->operands[0].leaves()) {
        const auto stride = sym::stride_along(atom->operands[0], Expr::of(leaf));
        if (leaf->kind != sym::Atom::Kind::coordinate || !stride) continue;
        const Expr piece = sym::floor_div(atom->operands[1], *stride);
        const bool divides = piece * *stride == atom->operands[1] && sym::mod(leaf->extent(), piece) == 0;
        if (divides && piece != 1 && piece != leaf->extent()) return std::pair(leaf->number, piece);
      }
    }
  }
  return std::nullopt;
}

/// Splits axes of the cotangent until no index divides them, as after a reshape or a repeat.
void split_divided_axes(Builder& b, View& how, Value& g) {
  for (std::size_t i = 0; i < how.index.size() && g->rank() < max_rank / 2;) {
    const auto found = divided_coordinate(how.index[i]);
    i = found ? 0 : i + 1;
    if (!found) continue;
    const auto [axis, piece] = *found;
    how.shape[axis] = sym::floor_div(how.shape[axis], piece);
    how.shape.insert(how.shape.begin() + axis + 1, piece);
    Exprs position = coordinates_of(how.shape);
    position[axis] = position[axis] * piece + position[axis + 1];
    position.erase(position.begin() + axis + 1);
    how.index = sym::substitute(how.index, sym::at(position));
    how.guards = sym::substitute(how.guards, sym::at(position));
    g = reshape(b, g, how.shape);
  }
}

/// Sums over the axes along which the view only repeats.
void sum_repeats(Builder& b, View& how, Value& g) {
  Exprs position = coordinates_of(how.shape);
  Ints repeats;
  for (int axis = 0; axis < g->rank(); ++axis) {
    if (position[axis] == 0 || uses(joined(how.index, how.guards), position[axis])) continue;
    repeats.push_back(axis);
    how.shape[axis] = 1;
  }
  g = reshape(b, sum_in_steps(b, g, repeats), how.shape);
}

/// Writes the coordinates of a view in terms of the element that it reads.
class Solver {
 public:
  Solver(const View& how, const Shape& source)
      : how_(how), given_(coordinates_of(how.shape)), solved_(given_.size(), 0), shape_(source) {}

  /// The view of the cotangent over [source..., summed...]. Nothing unless each index is linear in coordinates of its
  /// own.
  std::optional<View> inverse() {
    const Exprs elements = coordinates_of(shape_);
    for (std::size_t axis = 0; axis < elements.size(); ++axis) {
      if (!solve(how_.index[axis], elements[axis])) return std::nullopt;
    }
    for (std::size_t axis = 0; axis < given_.size(); ++axis) {
      if (given_[axis] != 0 && !uses(how_.index, given_[axis])) solved_[axis] = summed(how_.shape[axis]);
    }
    for (const Expr& guard : how_.guards) {
      // No element lies past an edge, so those guards hold already.
      const auto is_edge = [&](std::size_t i) {
        return guard == how_.index[i] || guard == shape_[i] - 1 - how_.index[i];
      };
      bool holds = false;
      for (std::size_t i = 0; i < elements.size(); ++i) holds = holds || is_edge(i);
      if (!holds) guards_.push_back(sym::substitute(guard, sym::at(solved_)));
    }
    return View{.shape = shape_, .index = solved_, .guards = guards_};
  }

 private:
  struct Digit {
    int axis;
    Expr step;
    bool is_reversed;
  };

  Expr summed(Expr extent) {
    shape_.push_back(extent);
    return coordinates_of(shape_).back();
  }

  void settle(const Digit& digit, Expr value) {
    solved_[digit.axis] = digit.is_reversed ? how_.shape[digit.axis] - 1 - value : value;
  }

  bool solve(Expr index, Expr element) {
    std::vector<Digit> digits;
    Expr rest = element - index;
    for (int axis = 0; axis < std::ssize(given_); ++axis) {
      if (!uses({index}, given_[axis])) continue;
      const auto stride = sym::stride_along(index, given_[axis]);
      const auto reads_it = [&](Expr e) { return e.depends_on(given_[axis]); };
      // A step that is a product of sizes is 0 only if there are no elements, but one of a broadcast may be.
      if (!stride || sym::complexity(*stride) > 0 || std::ranges::count_if(how_.index, reads_it) > 1) return false;
      const bool is_reversed = sym::known_at_most(*stride, 0);
      if ((!is_reversed && !sym::known_nonnegative(*stride)) || stride->terms().size() > 1) return false;
      digits.push_back({axis, is_reversed ? -*stride : *stride, is_reversed});
      rest += *stride * (is_reversed ? given_[axis] - (how_.shape[axis] - 1) : given_[axis]);
    }

    // Long axes are solved for first. One that overlaps them, as the taps of a window do, is summed over.
    std::ranges::stable_sort(digits, std::greater(), [&](const Digit& d) { return sym::estimate(how_.shape[d.axis]); });
    std::vector<Digit> apart;
    for (const Digit& digit : digits) {
      const auto fits_under = [&](const Digit& low, const Digit& high) {
        return sym::known_at_most(low.step * how_.shape[low.axis], high.step);
      };
      const auto is_apart = [&](const Digit& other) { return fits_under(digit, other) || fits_under(other, digit); };
      if (std::ranges::all_of(apart, is_apart)) {
        apart.insert(std::ranges::find_if(apart, [&](const Digit& other) { return fits_under(other, digit); }), digit);
        continue;
      }
      const Expr value = summed(how_.shape[digit.axis]);
      settle(digit, value);
      rest += -digit.step * value;
    }
    guards_.push_back(rest);
    for (const Digit& digit : apart) {
      settle(digit, sym::floor_div(rest, digit.step));
      guards_.push_back(how_.shape[digit.axis] * digit.step - 1 - rest);
      rest = sym::mod(rest, digit.step);
    }
    guards_.push_back(-rest);
    return true;
  }

  const View& how_;
  const Exprs given_;
  Exprs solved_;
  Shape shape_;
  Exprs guards_;
};

Value scattered(Builder& b, const View& how, Value source, Value g) {
  Exprs target = how.index;
  for (std::size_t axis = 0; axis < target.size() && !how.guards.empty(); ++axis)
    target[axis] = sym::clamp(target[axis], 0, source->shape()[axis] - 1);
  const Value guarded = view(b, g, {.shape = how.shape, .index = coordinates_of(how.shape), .guards = how.guards});
  return scatter(b, zeros_like(b, source), guarded, {}, {}, target, Scalar::add);
}

/// Where a view reads a run of one axis and all of the others.
struct Run {
  int axis;
  Expr start;
  Expr length;
};

std::optional<Run> run_of(const View& how, const Shape& source) {
  const Exprs first = sym::substitute(how.index, sym::at(Exprs(how.shape.size(), 0)));
  Exprs ends;
  for (const Expr& extent : how.shape) ends.push_back(extent - 1);
  const Exprs last = sym::substitute(how.index, sym::at(ends));
  std::optional<Run> run;
  for (int axis = 0; axis < std::ssize(source); ++axis) {
    const Expr length = last[axis] - first[axis] + 1;
    if (length == source[axis]) continue;
    for (const Expr& along : coordinates_of(how.shape)) {
      const auto stride = along == 0 ? 0 : sym::stride_along(how.index[axis], along);
      if (!stride || !sym::known_nonnegative(*stride)) return std::nullopt;
    }
    if (run || !sym::known_nonnegative(length - 1)) return std::nullopt;
    run = {axis, first[axis], length};
  }
  return how.guards.empty() ? run : std::nullopt;
}

void view_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Value source = node.input(0);
  View how = view_of(&node);
  if (how.inverse && how.guards.empty())
    return tape.add(source, view(b, g, {.shape = source->shape(), .index = *how.inverse, .inverse = how.index}));
  if (source->elements() == 0 || node.elements() == 0) return;
  split_divided_axes(b, how, g);
  sum_repeats(b, how, g);

  View within = how;
  Shape shape = source->shape();
  const auto run = run_of(how, shape);
  if (run) {
    within.index[run->axis] += -run->start;
    shape[run->axis] = run->length;
  }
  auto inverse = Solver(within, shape).inverse();
  if (!inverse) return tape.add(source, scattered(b, how, source, g));
  const Int depth = std::ssize(inverse->shape) - source->rank();
  if (depth == 0 && std::ranges::all_of(inverse->guards, sym::known_nonnegative) &&
      sym::product(how.shape) == sym::product(shape) && how.guards.empty()) {
    inverse->inverse = within.index;
  }
  Value piece = view(b, g, *inverse);
  if (depth > 0) piece = b.add(op::reduce, {piece}, {{"op", Scalar::add}, {"depth", depth}});
  if (run) {
    tape.add_slice(source, piece, run->axis, run->start);
  } else {
    tape.add(source, piece);
  }
}

void contiguous_rule(Tape& tape, const Node& node, Value g) {
  if (node.find<std::string>("kernel_edge"))
    fail("{}: an index-style kernel is opaque to gradients. Set the options raise_kernels and raise_first",
         node.source);
  tape.add(node.input(0), g);
}

void concat_rule(Tape& tape, const Node& node, Value g) {
  const Int axis = node.get<Int>("axis");
  const Exprs starts = piece_starts(node);
  for (std::size_t i = 0; const Value piece : node.inputs) {
    const Expr& start = starts[i++];
    tape.add(piece, [&] { return slice(tape.b, g, axis, start, piece->extent(axis)); });
  }
}

/// The positions of a gather or a scatter.
struct Places {
  Places(Builder& builder, const Node& indexed)
      : b(builder), node(indexed), indices(part(node.inputs, node.is(op::gather) ? 1 : 2, std::ssize(node.inputs))) {}

  Value read(Value data) const {
    return gather(b, data, indices, node.get<Exprs>("extents"), node.get<Exprs>("shape"), node.get<Exprs>("index"));
  }
  Value write(Value data, Value updates, std::optional<Scalar> combine = Scalar::add) const {
    return scatter(b, data, updates, indices, node.get<Exprs>("extents"), node.get<Exprs>("index"), combine);
  }

  Builder& b;
  const Node& node;
  Values indices;
};

void gather_rule(Tape& tape, const Node& node, Value g) {
  tape.add(node.input(0), [&] { return Places(tape.b, node).write(zeros_like(tape.b, node.input(0)), g); });
}

void scatter_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Places places(b, node);
  const Value data = node.input(0);
  const Value updates = node.input(1);
  const auto flag = [&](Value condition) { return cast(b, condition, node.dtype()); };
  const auto* combine = node.find<Scalar>("op");
  if (!combine || *combine == Scalar::add) {
    tape.add(data, [&] { return combine ? g : places.write(g, zeros_like(b, updates), std::nullopt); });
    tape.add(updates, [&] { return places.read(g); });
  } else if (*combine == Scalar::mul) {
    // The product of the others is that of those which are not 0, unless one of the others is.
    const auto nonzero = [&](Value x) { return where(b, equal(b, x, 0), 1, x); };
    const Value zeros = places.write(flag(equal(b, data, 0)), flag(equal(b, updates, 0)));
    const Value scaled = mul(b, g, places.write(nonzero(data), nonzero(updates), Scalar::mul));
    const auto share = [&](Value x, Value count, Value product) {
      return where(b, equal(b, count, flag(equal(b, x, 0))), div(b, product, nonzero(x)), 0);
    };
    tape.add(data, [&] { return share(data, zeros, scaled); });
    tape.add(updates, [&] { return share(updates, places.read(zeros), places.read(scaled)); });
  } else {
    const Value data_wins = equal(b, data, &node);
    const Value update_wins = equal(b, updates, places.read(&node));
    const Value share = div(b, g, places.write(flag(data_wins), flag(update_wins)));
    tape.add(data, [&] { return where(b, data_wins, share, 0); });
    tape.add(updates, [&] { return where(b, update_wins, places.read(share), 0); });
  }
}

}  // namespace

GradientRules movement_rules() {
  return {{&op::view, view_rule},
          {&op::contiguous, contiguous_rule},
          {&op::concat, concat_rule},
          {&op::gather, gather_rule},
          {&op::scatter, scatter_rule}};
}

}  // namespace ferrule::transforms
