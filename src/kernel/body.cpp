#include "kernel/body.hpp"

#include <algorithm>
#include <map>

#include "ops/blocks.hpp"
#include "ops/bounds.hpp"
#include "ops/experts.hpp"
#include "ops/forest.hpp"
#include "ops/winograd.hpp"
#include "passes/layouts.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;
using Kind = Instruction::Kind;

class BodyBuilder {
 public:
  BodyBuilder(const Group& group, const Memory& memory) : group_(group), memory_(memory) {}

  Task build(const Place& target) {
    if (group_.owner == group_.value && is_algorithm(*group_.value)) return build_algorithm(*group_.value, target);
    const Exprs position = group_.heavy ? lay_out_heavy() : lay_out_loops(target);
    const Value whole = group_.written_value();
    Store store{.value = group_.owner == group_.value ? compute(group_.value, position) : pull(group_.value, position)};
    Exprs written = position;
    if (whole == group_.owner && whole->is(op::concat)) {
      written[whole->get<Int>("axis")] += group_.start;
    } else if (whole == group_.owner && whole->is(op::scatter) && group_.part == 1) {
      written = indexed(*whole, checks_of(*whole, 2, position), position);
      store.condition = all_in_range(*whole, position);
      if (const auto* combine = whole->find<Scalar>("op")) store.combine = *combine;
    }
    note_source(group_.owner ? *group_.owner : *whole);
    store.access = {slot_of(target), passes::offset_in(whole->shape(), target.innermost, written)};
    kernel().stores = {store};
    task_.groups = {&group_};
    return std::move(task_);
  }

 private:
  Kernel& kernel() { return task_.kernel; }

  Task build_algorithm(const Node& node, const Place& target) {
    Algorithm algorithm{node.op};
    if (node.is(op::fft))
      algorithm = {node.op, node.get<Int>("inverse") != 0, static_cast<FftLayout>(node.get<Int>("layout"))};
    kernel().kind = algorithm;
    const Shape& shape = node.input(0)->shape();
    kernel().extents = part(shape, 0, std::ssize(shape) - 1);
    Exprs position = coordinates_of(kernel().extents);
    const Expr written = add_axis({node.elements()}).front();
    kernel().outer_axes = kernel().axes();
    position.push_back(add_axis({shape.back()}).front());
    kernel().extents = joined(kernel().extents, sizes_of_algorithm(node));
    Instruction result{Kind::product, node.dtype()};
    for (const Value input : node.inputs) {
      // A forest's tables are read anywhere, so the body only says where they start.
      const bool is_table = node.is(op::forest) && !result.operands.empty();
      result.operands.push_back(pull(input, is_table ? Exprs(input->rank(), 0) : position));
    }
    note_source(node);
    const int value = emit(result);
    kernel().stores = {{.access = {slot_of(target), written}, .value = value}};
    task_.groups = {&group_};
    return std::move(task_);
  }

  /// Adds one axis that walks all of `shape`, and gives the position in that.
  Exprs add_axis(const Shape& shape) {
    kernel().extents.push_back(sym::product(shape));
    return unflatten(kernel().coordinate(kernel().axes() - 1), shape);
  }

  /// Outer axes run in the target's memory order.
  Exprs lay_out_loops(const Place& target) {
    const Exprs inner = group_.inner.value_or(Exprs{});
    // A scatter's updates need not have the axes of its target.
    const bool has_own_axes = group_.written_value()->rank() != group_.value->rank();
    Exprs order = coordinates_of(group_.value->shape());
    if (!has_own_axes) order = passes::in_memory_order(order, target.innermost);
    std::erase_if(order, [&](Expr along) { return along == 0 || std::ranges::count(inner, along) > 0; });
    if (group_.inner) kernel().kind = Row{};
    kernel().outer_axes = static_cast<int>(order.size());
    Exprs renamed(group_.value->rank() + inner.size(), 0);
    for (const Expr& along : joined(order, inner))
      renamed[along.atom()->number] = add_axis({along.atom()->extent()}).front();
    inner_ = sym::substitute(inner, sym::at(renamed));
    return part(renamed, 0, group_.value->rank());
  }

  Exprs lay_out_heavy() {
    const Node& heavy = *group_.heavy;
    Instruction product{Kind::product, heavy.dtype()};
    Exprs position;
    if (heavy.is(op::winograd)) {
      position = lay_out_winograd(heavy);
    } else if (heavy.is(op::attend)) {
      position = lay_out_attention(heavy, product);
    } else if (heavy.is(op::expert_product)) {
      position = lay_out_experts(heavy);
    } else {
      position = lay_out_product(heavy);
    }
    note_source(heavy);
    product_ = emit(product);
    return sym::substitute(group_.destination, sym::at(position));
  }

  // Each of these gives the position in the heavy op's result.

  Exprs lay_out_winograd(const Node& heavy) {
    kernel().outer_axes = heavy.rank();
    kernel().extents = joined(heavy.shape(), part(heavy.input(0)->shape(), 1, heavy.input(0)->rank()));
    const Exprs at = coordinates_of(kernel().extents);
    const Exprs in_tiles = joined({at[Winograd::image]}, part(at, Winograd::tile_row, kernel().axes()));
    const Exprs in_kernels = joined(part(at, Winograd::point_row, kernel().axes()), {at[Winograd::outputs]});
    kernel().kind = Winograd{access(heavy.input(0), in_tiles), access(heavy.input(1), in_kernels),
                             access(heavy.input(2), in_kernels)};
    return part(at, 0, heavy.rank());
  }

  struct MatrixPositions {
    Exprs left;
    Exprs right;
    Exprs result;
  };

  /// Adds the axes [batch, rows, columns | depth...].
  MatrixPositions add_matrix_axes(const Node& heavy, Int batch_axes) {
    kernel().outer_axes = Product::depth_axis;
    const Exprs batch = add_axis(part(heavy.shape(), 0, batch_axes));
    const Exprs rows = joined(batch, add_axis(part(heavy.shape(), batch_axes, heavy.rank() - 1)));
    const Exprs column = add_axis({heavy.extent(-1)});
    Exprs depth;
    for (int axis = heavy.rank() - 1; axis < heavy.input(0)->rank(); ++axis)
      depth.push_back(add_axis({heavy.input(0)->extent(axis)}).front());
    return {joined(rows, depth), joined(joined(batch, depth), column), joined(rows, column)};
  }

  Exprs lay_out_product(const Node& heavy) {
    const auto [left, right, result] = add_matrix_axes(heavy, heavy.is(op::linear) ? 0 : heavy.get<Int>("batch_axes"));
    const bool depth_is_outer = heavy.find<Int>("depth_is_outer") != nullptr;
    Product product{.lhs = operand(heavy.input(0), left),
                    .lhs_depth_is_outer = depth_is_outer,
                    .rhs_depth_is_outer = depth_is_outer || heavy.find<Int>("rhs_depth_is_outer") != nullptr,
                    .is_unpacked = heavy.find<Int>("is_unpacked") != nullptr,
                    .blocks = layout_of(heavy)};
    product.rhs = operand(heavy.input(1), product.blocks ? Exprs{0} : right);
    if (heavy.inputs.size() > 2)
      product.rhs_scales =
          access(heavy.input(2), {sym::floor_div(right[0], scaled_square), sym::floor_div(right[1], scaled_square)});
    set_product(heavy, product);
    return result;
  }

  /// Where the rows have been sorted, the kernel's row is a place in their order, and each access looks its row up.
  Exprs lay_out_experts(const Node& heavy) {
    auto [left, right, result] = add_matrix_axes(heavy, 0);
    Product product{.blocks = layout_of(heavy), .has_experts = true};
    const Int experts = product.blocks ? heavy.get<Int>("matrices") : *heavy.input(1)->extent(0).constant();
    const auto looked_up = [&](Value table, Expr at, Expr limit) {
      return sym::variable(check(heavy, pull(table, {at}), limit), limit);
    };
    if (heavy.inputs.size() > order_operand) {
      left[0] = result[0] = looked_up(heavy.input(order_operand), left[0], heavy.extent(0));
      product.runs = {access(heavy.input(starts_operand), {0}), experts};
    }
    const Expr expert = looked_up(heavy.input(choices_operand), left[0], experts);
    product.lhs = access(heavy.input(0), left);
    product.rhs =
        access(heavy.input(1), product.blocks ? Exprs{expert * sym::floor_div(heavy.input(1)->elements(), experts)}
                                              : joined({expert}, right));
    set_product(heavy, product);
    return result;
  }

  void set_product(const Node& heavy, Product product) {
    product.element = kernel().buffers[product.lhs.buffer];
    product.rounds_rows = product.blocks && heavy.get<Int>("rounds") != 0;
    kernel().kind = std::move(product);
  }

  Exprs lay_out_attention(const Node& heavy, Instruction& product) {
    const auto [left, right, result] = add_matrix_axes(heavy, heavy.rank() - 2);
    kernel().kind = Attention{.zeroing = zeroing_of(heavy), .weighing = weighing_of(heavy)};
    product.operands = {pull(heavy.input(0), left)};
    attention().values = keys_or_values(heavy.input(1), right, Attention::value_width_axis);
    return result;
  }

  Attention& attention() { return std::get<Attention>(kernel().kind); }

  Attention::Operand keys_or_values(Value value, const Exprs& position, int width_axis) {
    if (!value->is(op::scaled_codes)) return {operand(value, position), Attention::key_axis, width_axis};
    return {operand(value->input(0), position), Attention::key_axis, width_axis, operand(value->input(1), position)};
  }

  /// Gives the number of the pair.
  int add_scores(const Node& node, const Exprs& position) {
    const int width_axis = kernel().axes();
    const Expr width = add_axis({node.input(0)->extent(-1)}).front();
    const Exprs head = part(position, 0, node.rank() - 2);
    const Access queries = operand(node.input(0), joined(head, {position[node.rank() - 2], width}));
    const Attention::Operand keys = keys_or_values(node.input(1), joined(head, {position.back(), width}), width_axis);
    attention().scores.push_back({{queries, Attention::query_axis, width_axis}, keys});
    return static_cast<int>(attention().scores.size()) - 1;
  }

  void note_source(const Node& node) {
    if (!node.source.empty() && std::ranges::count(task_.sources, node.source) == 0)
      task_.sources.push_back(node.source);
  }

  int slot_of(const Place& place) { return task_.slot_of(place.buffer, memory_.buffers); }
  int emit(const Instruction& instruction) { return add_once(kernel().body, instruction); }

  Access stored_at(Value value, const Exprs& position) {
    const Place place = memory_.place_of(value);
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

  /// Of a heavy op.
  Access operand(Value value, const Exprs& position) {
    if (!passes::is_indexed(value)) return access(value, position);
    note_source(*value);
    return access(value->input(0), indexed(*value, checks_of(*value, 1, position), position));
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
      const Value indices = node.input(first_operand + checks.size());
      checks.push_back(check(node, pull(indices, position), extent, is_within(indices, extent)));
    }
    return checks;
  }

  /// The nodes of one source share a site, so that equal checks are made once.
  /// A run with no sites need not be waited for.
  int check(const Node& node, int given, Expr extent, bool is_good = false) {
    const int site =
        is_good ? no_site : static_cast<int>(std::ranges::find(task_.sites, node.source) - task_.sites.begin());
    if (site == std::ssize(task_.sites)) task_.sites.push_back(node.source);
    return emit(
        {.kind = Kind::check, .dtype = DType::i64, .operands = {given}, .access = {.offset = extent}, .site = site});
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
      const Value indices = scatter.input(operand++);
      if (is_within(indices, extent)) continue;
      const int given = pull(indices, position);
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
      instruction.pair = node.find<Int>("is_product") ? 1 : 0;
      if (const Int* usual = node.find<Int>("usual_terms")) instruction.number.integer = *usual;
      instruction.operands = {pull(node.input(0), reduced_position(node, position, inner_))};
    } else if (node.is(op::scores)) {
      instruction.pair = add_scores(node, position);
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
    if (memory_.is_stored[value->id] && !value->is(op::view)) return load(value, position);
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
  const Memory& memory_;
  Task task_;
  Exprs inner_;
  int product_ = 0;
  std::map<std::vector<const void*>, Pulled> pulled_;
};

/// A product's right operand is read front to back, however its offset is spelled.
int complexity_of_walk(Kernel kernel) {
  if (auto* product = std::get_if<Product>(&kernel.kind); product && !product->rhs_depth_is_outer) product->rhs = {};
  return complexity_of(std::move(kernel));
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

/// Whether a product's left operand is still one unguarded run along the last axis.
bool keeps_runs(const Kernel& kernel) {
  const auto* product = std::get_if<Product>(&kernel.kind);
  const Expr last = kernel.coordinate(kernel.axes() - 1);
  if (!product || product->lhs_depth_is_outer) return true;
  return sym::stride_along(product->lhs.offset, last) == (last == 0 ? 0 : 1) &&
         std::ranges::none_of(product->lhs.guards, [&](Expr guard) { return guard.depends_on(last); });
}

}  // namespace

Task build_kernel(const Group& group, const Place& target, const Memory& memory) {
  return BodyBuilder(group, memory).build(target);
}

void merge_axes(Kernel& kernel) {
  if (kernel.is_heavy() && !kernel.is<Product>()) return;
  const int first = kernel.is<Product>() ? kernel.outer_axes : 0;
  for (int axis = kernel.axes() - 2; axis >= first; --axis) {
    if (axis + 1 == kernel.outer_axes) continue;
    Kernel joined = with_axes_joined(kernel, axis);
    if (keeps_runs(joined) && complexity_of_walk(joined) <= complexity_of_walk(kernel)) kernel = std::move(joined);
  }
}

}  // namespace ferrule::lir
