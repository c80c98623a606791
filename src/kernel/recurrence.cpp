#include "kernel/recurrence.hpp"

#include <algorithm>

#include "ops/host.hpp"
#include "ops/primitives.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;
using Kind = Instruction::Kind;

// The cell is compiled as one kernel, so it has that limit.
constexpr std::size_t max_body_nodes = 256;

/// The value that an operand is a copy of, perhaps with zeros after each row.
Value without_padding(Value operand) {
  while (operand->is(op::contiguous)) operand = operand->input(0);
  const View how = view_of(operand);
  const Value source = viewed(operand);
  const bool is_padded = source->rank() == 2 && how.shape.size() == 2 && how.shape[0] == source->extent(0) &&
                         how.index == coordinates_of(how.shape) && how.fill == 0 &&
                         how.guards == Exprs{source->extent(1) - 1 - how.index[1]};
  return is_padded ? source : operand;
}

/// Writes a loop's body as a kernel's. Until it is known to fit, it only lists the values that need buffers.
class CellBuilder {
 public:
  CellBuilder(const Graph& body, Value product, Value hidden, Int carried, Kernel& kernel)
      : body_(body), product_(product), hidden_(hidden), carried_(carried), kernel_(kernel) {}

  int pull(Value value, const Exprs& position) {
    if (const auto number = uniform_value(value))
      return emit({.kind = Kind::constant, .dtype = value->dtype(), .number = *number});
    const auto is_same = [&](const Pulled& other) { return other.value == value && other.position == position; };
    if (const auto found = std::ranges::find_if(pulled_, is_same); found != pulled_.end()) return found->instruction;
    fits &= pulled_.size() < 4 * max_body_nodes;
    const int instruction = fits ? compute(value, position) : 0;
    pulled_.push_back({value, position, instruction});
    return instruction;
  }

  /// For a value in memory, or a view of one. Its buffer is its position in `stored`.
  Access access(Value value, const Exprs& position) {
    const View how = view_of(value);
    const Value source = viewed(value);
    const Exprs index = sym::substitute(how.index, sym::at(position));
    const auto input = std::ranges::find(body_.inputs, source) - body_.inputs.begin();
    const bool is_carried = input > 0 && input <= carried_;
    fits &= source->is_static() || (input > 0 && input < std::ssize(body_.inputs));
    fits &= how.guards.empty() && (!is_carried || index == own_position());
    const auto slot = static_cast<int>(std::ranges::find(stored, source) - stored.begin());
    if (slot == std::ssize(stored)) stored.push_back(source);
    return {slot, flatten(index, source->shape())};
  }

  Exprs own_position() const { return {kernel_.coordinate(Recurrence::row), kernel_.coordinate(Recurrence::unit)}; }

  bool fits = true;
  Values stored;

 private:
  int emit(const Instruction& instruction) { return add_once(kernel_.body, instruction); }
  int index_of(Expr e) { return emit({.kind = Kind::index, .dtype = DType::i64, .access = {.offset = e}}); }
  int load(Value value, const Exprs& position) {
    return emit({.kind = Kind::load, .dtype = value->dtype(), .access = access(value, position)});
  }

  int gate_at(const Exprs& position) {
    const Int units = hidden_->extent(1).constant().value_or(1);
    const Int start = (position[1] - own_position()[1]).constant().value_or(-1);
    fits &= position[0] == own_position()[0] && start >= 0 && start % units == 0;
    return emit({.kind = Kind::product, .dtype = DType::f32, .pair = static_cast<int>(start / units)});
  }

  /// The iteration is a coordinate here, so picking a row by it needs no check.
  int picked(const Node& gather, const Exprs& position) {
    for (std::size_t i = 1; const Expr& extent : gather.get<Exprs>("extents")) {
      const Value indices = gather.input(i++);
      fits &= viewed(indices) == body_.inputs.front() && view_of(indices).guards.empty() &&
              sym::known_at_most(kernel_.extents[Recurrence::step], extent);
    }
    const auto at_step = [&](const sym::Atom& leaf) -> std::optional<Expr> {
      return leaf.kind == sym::Atom::Kind::variable ? kernel_.coordinate(Recurrence::step) : sym::at(position)(leaf);
    };
    return pull(gather.input(0), sym::substitute(gather.get<Exprs>("index"), at_step));
  }

  int compute(Value value, const Exprs& position) {
    const Node& node = *value;
    if (value == product_) return gate_at(position);
    if (value == body_.inputs.front()) return index_of(kernel_.coordinate(Recurrence::step));
    if (node.is(op::index)) return index_of(sym::substitute(node.get<Exprs>("value").front(), sym::at(position)));
    if (node.is(op::view) && view_of(value).guards.empty())
      return pull(node.input(0), sym::substitute(view_of(value).index, sym::at(position)));
    if (node.is_static()) return load(value, position);
    if (node.is(op::gather)) return picked(node, position);
    if (node.is(op::contiguous)) return pull(node.input(0), position);
    if (!node.is(op::map)) return load(value, position);
    Instruction instruction{Kind::scalar, node.dtype(), node.get<Scalar>("op")};
    for (const Value input : node.inputs) instruction.operands.push_back(pull(input, position));
    return emit(instruction);
  }

  struct Pulled {
    Value value;
    Exprs position;
    int instruction;
  };

  const Graph& body_;
  const Value product_;
  const Value hidden_;
  const Int carried_;
  Kernel& kernel_;
  std::vector<Pulled> pulled_;
};

bool is_true(Value flag) { return known_integer(flag).value_or(0).range().low > 0; }

/// Whether the count is known, and all that the loop carries and collects has this shape.
bool is_regular(const Node& loop, const Shape& shape) {
  const Graph& body = *loop.get<Subgraph>("body");
  for (std::size_t i = 1; i < body.inputs.size(); ++i) {
    if (body.inputs[i]->type != loop.input(i + 1)->type) return false;
    if (std::cmp_less_equal(i, loop.get<Int>("carried")) && !is_carried_in_place(loop, i + 1)) return false;
  }
  const auto has_shape = [&](const Output& output) { return output.value->shape() == shape; };
  return known_integer(loop.input(0)) && is_true(loop.input(1)) && is_true(body.outputs.front().value) &&
         std::all_of(body.outputs.begin() + 1, body.outputs.end(), has_shape) && body.nodes().size() <= max_body_nodes;
}

Task filling(int buffer, const std::vector<Buffer>& all) {
  Task task;
  task.kernel.extents = {all[buffer].elements};
  task.kernel.outer_axes = 1;
  task.kernel.body = {{.kind = Kind::constant, .dtype = DType::f32, .number = {.real = -0.0}}};
  task.kernel.stores = {{.access = {task.slot_of(buffer, all), task.kernel.coordinate(0)}}};
  return task;
}

}  // namespace

std::vector<Task> as_recurrence(const Node& loop, const passes::Traits& traits, const LoopBuffers& buffers) {
  const Graph& body = *loop.get<Subgraph>("body");
  const auto is_product = [](const Node& node) { return node.is(op::contract) && !node.is_static(); };
  if (!traits.fuses_recurrence || std::ranges::count_if(body.nodes(), is_product) != 1) return {};
  const Value product = &*std::ranges::find_if(body.nodes(), is_product);
  const Value hidden = without_padding(product->input(0));
  const Value weights = product->input(1);
  const Int carried = loop.get<Int>("carried");
  const auto fed_back = std::ranges::find(body.inputs, hidden) - body.inputs.begin() - 1;
  if (fed_back < 0 || fed_back >= carried || hidden->rank() != 2 || weights->rank() != 2 || !weights->is_static() ||
      hidden->dtype() != DType::f32 || !is_regular(loop, hidden->shape()))
    return {};
  const Expr rows = hidden->extent(0);
  const Int units = hidden->extent(1).constant().value_or(0);
  const Int gates = units > 0 ? weights->extent(1).constant().value_or(0) / units : 0;
  const DType storage = traits.weight_storage(traits.type_of(*product, false));
  if (gates == 0 || weights->extent(1) != gates * units || !traits.fuses_recurrence(storage, rows, units, gates))
    return {};

  Task task;
  Kernel& kernel = task.kernel;
  const Expr steps = sym::max(known_integer(loop.input(0)).value_or(0), 0);
  kernel.extents = {rows, units, steps, gates, weights->extent(0)};
  kernel.outer_axes = Recurrence::step;
  const Exprs at = coordinates_of(kernel.extents);
  CellBuilder cell(body, product, hidden, carried, kernel);
  std::vector<int> results;
  for (const Output& output : std::span(body.outputs).subspan(1))
    results.push_back(cell.pull(output.value, cell.own_position()));
  const bool shares_weights = std::ranges::count(cell.stored, viewed(weights)) > 0;
  kernel.kind = Recurrence{
      .weights = cell.access(weights, {at[Recurrence::depth], at[Recurrence::gate] * units + at[Recurrence::unit]})};
  if (!cell.fits || shares_weights) return {};

  std::vector<int> slots;
  for (const Value value : cell.stored) {
    const auto input = std::ranges::find(body.inputs, value) - body.inputs.begin();
    const DType dtype = value == viewed(weights) ? storage : value->dtype();
    slots.push_back(
        task.slot_of(value->is_static() ? buffers.add_constant(value, dtype) : buffers.inputs[input], buffers.all));
  }
  for_each_access(kernel, [&](Access& access) {
    if (access.buffer >= 0) access.buffer = slots[access.buffer];
  });
  const Expr own = flatten(cell.own_position(), hidden->shape());
  for (Int i = 0; i < std::ssize(results); ++i) {
    const int buffer = i < carried ? buffers.inputs[1 + i] : buffers.stacks[i - carried];
    const Expr offset = i < carried ? own : at[Recurrence::step] * hidden->elements() + own;
    if (buffer >= 0) kernel.stores.push_back({{task.slot_of(buffer, buffers.all), offset}, results[i]});
  }
  const Shape exchanged{steps, rows, weights->extent(0)};
  const int exchange = buffers.add_temporary({storage, exchanged});
  auto& recurrence = std::get<Recurrence>(kernel.kind);
  recurrence.exchange = {task.slot_of(exchange, buffers.all),
                         flatten(Exprs{at[Recurrence::step], at[Recurrence::row], at[Recurrence::depth]}, exchanged)};
  recurrence.fed_back = static_cast<int>(fed_back);
  return {filling(exchange, buffers.all), std::move(task)};
}

}  // namespace ferrule::lir
