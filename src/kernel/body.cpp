#include "kernel/body.hpp"

#include <algorithm>
#include <map>

#include "ops/blocks.hpp"
#include "ops/winograd.hpp"
#include "passes/layouts.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;
using Kind = Instruction::Kind;

class BodyBuilder {
 public:
  BodyBuilder(const Group& group, const std::vector<bool>& is_stored, const std::function<Place(Value)>& place_of)
      : group_(group), is_stored_(is_stored), place_of_(place_of) {}

  Launch build(const Place& target) {
    const Exprs position = group_.heavy ? lay_out_product() : lay_out_loops(target);
    const Value owner = group_.owner ? group_.owner : group_.value;
    Store& store = kernel().store;
    store.value = group_.owner == group_.value ? compute(group_.value, position) : pull(group_.value, position);
    Exprs written = position;
    if (group_.owner && owner->is(op::concat)) {
      written[owner->get<Int>("axis")] += group_.start;
    } else if (group_.owner && owner->is(op::scatter) && group_.part == 1) {
      written = indexed(*owner, checks_of(*owner, 2, position), position);
      store.condition = all_in_range(*owner, position);
      if (const auto* combine = owner->find<Scalar>("op")) store.combine = *combine;
    }
    note_source(*owner);
    store.access = {slot_of(target), passes::offset_in(owner->shape(), target.innermost, written)};
    launch_.group = &group_;
    return std::move(launch_);
  }

 private:
  Kernel& kernel() { return launch_.kernel; }

  /// Adds one axis that walks all of `shape`, and gives the position in that.
  Exprs add_axis(const Shape& shape) {
    kernel().extents.push_back(sym::product(shape));
    return unflatten(kernel().coordinate(kernel().axes() - 1), shape);
  }

  /// Outer axes run in the target's memory order.
  Exprs lay_out_loops(const Place& target) {
    const Exprs inner = group_.inner.value_or(Exprs{});
    // A scatter's updates need not have the axes of its target.
    const bool has_own_axes = group_.owner && group_.owner->rank() != group_.value->rank();
    Exprs order = coordinates_of(group_.value->shape());
    if (!has_own_axes) order = passes::in_memory_order(order, target.innermost);
    std::erase_if(order, [&](Expr along) { return along == 0 || std::ranges::count(inner, along) > 0; });
    kernel().kind = group_.inner ? Kernel::Kind::row : Kernel::Kind::loop;
    kernel().outer_axes = static_cast<int>(order.size());
    Exprs renamed(group_.value->rank() + inner.size(), 0);
    for (const Expr& along : joined(order, inner))
      renamed[along.atom()->number] = add_axis({along.atom()->extent()}).front();
    inner_ = sym::substitute(inner, sym::at(renamed));
    return part(renamed, 0, group_.value->rank());
  }

  Exprs lay_out_winograd(const Node& heavy) {
    kernel().kind = Kernel::Kind::winograd;
    kernel().outer_axes = heavy.rank();
    kernel().extents = joined(heavy.shape(), part(heavy.input(0)->shape(), 1, 6));
    const Exprs at = coordinates_of(kernel().extents);
    kernel().streams = {access(heavy.input(0), joined({at[0]}, part(at, 4, 9))),
                        access(heavy.input(1), joined(part(at, 6, 9), {at[3]})),
                        access(heavy.input(2), joined(part(at, 6, 9), {at[3]}))};
    note_source(heavy);
    product_ = emit({Kind::product, heavy.dtype()});
    return group_.destination;
  }

  Exprs lay_out_product() {
    const Node& heavy = *group_.heavy;
    if (heavy.is(op::winograd)) return lay_out_winograd(heavy);
    const bool is_contract = !heavy.is(op::attend);
    const int rank = heavy.rank();
    const Int batch_axes = heavy.is(op::linear) ? 0 : is_contract ? heavy.get<Int>("batch_axes") : rank - 2;
    kernel().kind = is_contract ? Kernel::Kind::contract : Kernel::Kind::attention;
    kernel().outer_axes = 3;
    const Exprs batch = add_axis(part(heavy.shape(), 0, batch_axes));
    const Exprs rows = joined(batch, add_axis(part(heavy.shape(), batch_axes, rank - 1)));
    const Exprs column = add_axis({heavy.extent(-1)});
    Exprs depth;
    for (int axis = rank - 1; axis < heavy.input(0)->rank(); ++axis)
      depth.push_back(add_axis({heavy.input(0)->extent(axis)}).front());
    const Exprs right = joined(joined(batch, depth), column);
    Instruction product{Kind::product, heavy.dtype()};
    if (is_contract) {
      kernel().blocks = layout_of(heavy);
      kernel().depth_is_outer = heavy.find<Int>("depth_is_outer") != nullptr;
      kernel().rounds_rows = kernel().blocks && heavy.get<Int>("rounds") != 0;
      kernel().streams = {access(heavy.input(0), joined(rows, depth)),
                          access(heavy.input(1), kernel().blocks ? Exprs{0} : right)};
      if (const auto* epsilon = heavy.find<double>("epsilon")) {
        kernel().norm_epsilon = *epsilon;
        kernel().streams.push_back(access(heavy.input(2), depth));
      } else if (heavy.inputs.size() > 2) {
        kernel().streams.push_back(access(heavy.input(2), joined(rows, depth)));
      }
    } else {
      product.operands = {pull(heavy.input(0), joined(rows, depth))};
      kernel().streams.insert(kernel().streams.begin() + 2, access(heavy.input(1), right));
      kernel().weighing = weighing_of(heavy);
      kernel().zeroing = zeroing_of(heavy);
    }
    note_source(heavy);
    product_ = emit(product);
    return sym::substitute(group_.destination, sym::at(joined(rows, column)));
  }

  void note_source(const Node& node) {
    if (!node.source.empty() && std::ranges::count(launch_.sources, node.source) == 0)
      launch_.sources.push_back(node.source);
  }

  int slot_of(const Place& place) {
    const auto found = std::ranges::find(launch_.buffers, place.buffer);
    if (found != launch_.buffers.end()) return static_cast<int>(found - launch_.buffers.begin());
    launch_.buffers.push_back(place.buffer);
    kernel().buffers.push_back(place.dtype);
    return static_cast<int>(launch_.buffers.size()) - 1;
  }

  int emit(const Instruction& instruction) {
    const auto is_same = [&](const Instruction& other) {
      return other.kind == instruction.kind && other.dtype == instruction.dtype && other.op == instruction.op &&
             other.operands == instruction.operands && other.access == instruction.access &&
             other.site == instruction.site &&
             std::bit_cast<Int>(other.number.real) == std::bit_cast<Int>(instruction.number.real) &&
             other.number.integer == instruction.number.integer;
    };
    const auto found = std::ranges::find_if(kernel().body, is_same);
    if (found != kernel().body.end()) return static_cast<int>(found - kernel().body.begin());
    kernel().body.push_back(instruction);
    return static_cast<int>(kernel().body.size()) - 1;
  }

  Access stored_at(Value value, const Exprs& position) {
    const Place place = place_of_(value);
    return {slot_of(place), passes::offset_in(value->shape(), place.innermost, position)};
  }

  /// For a stored value, or a view of one.
  Access access(Value value, const Exprs& position) {
    const View how = view_of(value);
    Access found = stored_at(viewed(value), sym::substitute(how.index, sym::at(position)));
    found.guards = sym::substitute(how.guards, sym::at(position));
    std::erase_if(found.guards, sym::known_nonnegative);
    return found;
  }

  int load(Value value, const Exprs& position, std::vector<int> checks = {}) {
    Instruction instruction{.kind = Kind::load,
                            .dtype = value->dtype(),
                            .access = access(value, position),
                            .number = number_of(view_of(value).fill, value->dtype())};
    // An index drops out of the address if its axis has one element or repeats one, but it must still be checked.
    for (const int used : instruction.dependencies()) std::erase(checks, used);
    instruction.operands = std::move(checks);
    return emit(instruction);
  }

  /// One for each tensor of indices of a gather or a scatter.
  std::vector<int> checks_of(const Node& node, std::size_t first_operand, const Exprs& position) {
    std::vector<int> checks;
    for (const Expr& extent : node.get<Exprs>("extents")) {
      const int given = pull(node.input(first_operand + checks.size()), position);
      const int site = static_cast<int>(launch_.sites.size());
      launch_.sites.push_back(node.source);
      checks.push_back(emit(
          {.kind = Kind::check, .dtype = DType::i64, .operands = {given}, .access = {.offset = extent}, .site = site}));
    }
    return checks;
  }

  /// The position that a gather reads or a scatter writes.
  static Exprs indexed(const Node& node, const std::vector<int>& checks, const Exprs& position) {
    return sym::substitute(node.get<Exprs>("index"), [&](const sym::Atom& leaf) -> std::optional<Expr> {
      if (leaf.kind != sym::Atom::Kind::variable) return sym::at(position)(leaf);
      return sym::variable(checks[leaf.number], node.get<Exprs>("extents")[leaf.number]);
    });
  }

  /// A run that fails must not have overwritten element 0 of a state.
  std::optional<int> all_in_range(const Node& scatter, const Exprs& position) {
    const auto flag = [&](Scalar op, int a, int b) { return emit({Kind::scalar, DType::boolean, op, {a, b}}); };
    const auto number = [&](Expr e) {
      return emit({.kind = Kind::index, .dtype = DType::i64, .access = {.offset = e}});
    };
    std::optional<int> all;
    std::size_t operand = 2;
    for (const Expr& extent : scatter.get<Exprs>("extents")) {
      const int given = pull(scatter.input(operand++), position);
      const int fits =
          flag(Scalar::bit_and, flag(Scalar::le, number(-extent), given), flag(Scalar::lt, given, number(extent)));
      all = all ? flag(Scalar::bit_and, *all, fits) : fits;
    }
    return all;
  }

  int compute(Value value, const Exprs& position) {
    const Node& node = *value;
    if (value == group_.heavy) return product_;
    if (node.is(op::view)) {
      const View how = view_of(value);
      return how.guards.empty() ? pull(node.input(0), sym::substitute(how.index, sym::at(position)))
                                : load(value, position);
    }
    Instruction instruction{Kind::scalar, node.dtype()};
    if (const auto* scalar = node.find<Scalar>("op")) instruction.op = *scalar;
    if (node.is(op::index)) {
      instruction.kind = Kind::index;
      instruction.access.offset = sym::substitute(node.get<Exprs>("value").front(), sym::at(position));
      return emit(instruction);
    }
    if (node.is(op::reduce)) {
      instruction.kind = Kind::reduce;
      instruction.operands = {pull(node.input(0), reduced_position(node, position, inner_))};
    } else if (node.is(op::scores)) {
      const Exprs width = add_axis({node.input(0)->extent(-1)});
      const Int rank = node.rank();
      instruction.site = kernel().streams.empty() ? 0 : 3;
      kernel().streams.push_back(access(node.input(0), joined(part(position, 0, rank - 1), width)));
      kernel().streams.push_back(
          access(node.input(1), joined(part(position, 0, rank - 2), {position.back(), width.front()})));
      instruction.kind = Kind::score;
    } else if (node.is(op::gather)) {
      const std::vector<int> checks = checks_of(node, 1, position);
      const int loaded = load(node.input(0), indexed(node, checks, position), checks);
      note_source(node);
      return loaded;
    } else {
      for (const Value input : node.inputs) instruction.operands.push_back(pull(input, position));
      if (node.is(op::contiguous)) return instruction.operands.front();
      if (node.is(op::cumulative)) instruction.kind = Kind::scan;
    }
    note_source(node);
    return emit(instruction);
  }

  int pull(Value value, const Exprs& position) {
    if (const auto number = uniform_value(value))
      return emit({.kind = Kind::constant, .dtype = value->dtype(), .number = *number});
    if (is_stored_[value->id] && !value->is(op::view)) return load(value, position);
    std::vector<const void*> key{value};
    for (const Expr& e : position) key.push_back(e.identity());
    if (!pulled_.contains(key)) pulled_.emplace(key, Pulled{compute(value, position), position});
    return pulled_.at(key).instruction;
  }

  struct Pulled {
    int instruction;
    Exprs position;  ///< Keeps alive what the key points at.
  };

  const Group& group_;
  const std::vector<bool>& is_stored_;
  const std::function<Place(Value)>& place_of_;
  Launch launch_;
  Exprs inner_;
  int product_ = 0;
  std::map<std::vector<const void*>, Pulled> pulled_;
};

int complexity_of(Kernel kernel) {
  // A product's right operand is read front to back, however its offset is spelled.
  if (kernel.kind == Kernel::Kind::contract && !kernel.depth_is_outer) kernel.streams.pop_back();
  int total = 0;
  for_each_expression(kernel, [&](Expr& e) { total += sym::complexity(e); });
  return total;
}

/// The kernel with `axis` and the next as one.
Kernel with_axes_joined(const Kernel& kernel, int axis) {
  Exprs extents = kernel.extents;
  const Shape pair = part(extents, axis, axis + 2);
  extents[axis] = pair[0] * pair[1];
  extents.erase(extents.begin() + axis + 1);
  const Exprs fresh = coordinates_of(extents);
  const Exprs position =
      joined(joined(part(fresh, 0, axis), unflatten(fresh[axis], pair)), part(fresh, axis + 1, std::ssize(fresh)));
  Kernel result = substituted(kernel, sym::at(position));
  result.extents = extents;
  if (axis < kernel.outer_axes) --result.outer_axes;
  return result;
}

}  // namespace

Launch build_kernel(const Group& group, const Place& target, const std::vector<bool>& is_stored,
                    const std::function<Place(Value)>& place_of) {
  return BodyBuilder(group, is_stored, place_of).build(target);
}

void merge_axes(Kernel& kernel) {
  if (kernel.kind >= Kernel::Kind::attention) return;
  const int first = kernel.kind == Kernel::Kind::contract ? kernel.outer_axes : 0;
  for (int axis = kernel.axes() - 2; axis >= first; --axis) {
    if (axis + 1 == kernel.outer_axes) continue;
    Kernel joined = with_axes_joined(kernel, axis);
    // A stream's guards must not change along its last axis.
    const Expr last = joined.coordinate(joined.axes() - 1);
    const bool keeps_streams =
        kernel.streams.empty() || kernel.depth_is_outer ||
        (sym::stride_along(joined.streams[0].offset, last) == (last == 0 ? 0 : 1) &&
         std::ranges::none_of(joined.streams[0].guards, [&](Expr guard) { return guard.depends_on(last); }));
    if (keeps_streams && complexity_of(joined) <= complexity_of(kernel)) kernel = std::move(joined);
  }
}

}  // namespace ferrule::lir
