// Writes a graph in ONNX's ops. A view that only reorders or repeats axes becomes Reshape, Transpose and Expand. Any
// other becomes a Gather from offsets that the file computes.
#include <algorithm>
#include <numeric>

#include "import/onnx/writer.hpp"
#include "ops/decompose.hpp"
#include "ops/params.hpp"
#include "ops/rules.hpp"
#include "ops/training.hpp"
#include "passes/passes.hpp"
#include "train/onnx_files.hpp"

namespace ferrule::train {
namespace {

using namespace ir;
using ir::Graph, ir::Value, onnx::Message;
using Name = std::string;
using Settings = std::map<std::string, std::variant<Int, float, Ints, std::string>>;

constexpr int opset = 18;
constexpr int ir_version = 9;

std::string attribute_message(const std::string& name, const Settings::mapped_type& value) {
  Message attribute;
  attribute.text(1, name);
  if (const auto* real = std::get_if<float>(&value)) attribute.real(2, *real).integer(20, 1);
  if (const auto* integer = std::get_if<Int>(&value)) attribute.integer(3, *integer).integer(20, 2);
  if (const auto* text = std::get_if<std::string>(&value)) attribute.text(4, *text).integer(20, 3);
  if (const auto* list = std::get_if<Ints>(&value)) {
    for (const Int entry : *list) attribute.integer(8, entry);
    attribute.integer(20, 7);
  }
  return attribute.bytes;
}

std::string port_message(const std::string& name, const Type& type) {
  Message shape;
  for (const Expr& extent : type.shape) {
    const std::string symbol = extent.atom() && extent.atom()->is_leaf() ? extent.atom()->name : to_string(extent);
    shape.text(1, (extent.constant() ? Message().integer(1, *extent.constant()) : Message().text(2, symbol)).bytes);
  }
  const std::string tensor = Message().integer(1, onnx::element_type_of(type.dtype)).text(2, shape.bytes).bytes;
  return Message().text(1, name).text(2, Message().text(1, tensor).bytes).bytes;
}

/// The axes that `offset` walks, outermost first, if it walks all of a tensor of `elements` densely.
std::optional<Ints> dense_order(Expr offset, const Shape& shape, Expr elements) {
  const Exprs position = coordinates_of(shape);
  Ints order;
  Expr stride = 1;
  for (std::size_t tries = 0; tries < shape.size(); ++tries) {
    const auto next =
        std::ranges::find_if(position, [&](Expr at) { return !at.constant() && stride_along(offset, at) == stride; });
    if (next == position.end()) break;
    order.insert(order.begin(), next - position.begin());
    offset = offset - *next * stride;
    stride *= shape[order.front()];
  }
  return offset == 0 && stride == elements ? std::optional(order) : std::nullopt;
}

class GraphWriter {
 public:
  GraphWriter(const Graph& graph, OnnxFile& file) : graph_(graph), file_(file), names_(graph.nodes().size()) {}

  std::string write() {
    for (const Value input : graph_.inputs) {
      const Name& name = names_[input->id] = name_of(input);
      if (is_param(input)) {
        out_.text(5, file_.tensor(name, *initial_value(input)));
      } else {
        out_.text(11, port_message(name, input->type));
      }
    }
    for (const Node& node : graph_.nodes()) {
      if (!node.is(op::input)) names_[node.id] = translate(node);
    }
    for (const auto& [name, value] : graph_.outputs) {
      if (std::ranges::count(graph_.inputs, name, [](Value input) { return name_of(input); }) > 0)
        fail("in ONNX, an input and an output cannot both be named '{}'", name);
      out_.text(1, Message().text(1, of(value)).text(2, name).text(4, "Identity").bytes);
      out_.text(12, port_message(name, value->type));
    }
    return std::move(out_.text(2, graph_.name).bytes);
  }

 private:
  const Name& of(Value value) const { return names_[value->id]; }
  Name fresh() { return fmt::format("(value {})", count_++); }

  Name emit(std::string_view op, const std::vector<Name>& inputs, const Settings& settings = {}) {
    Message node;
    for (const Name& input : inputs) node.text(1, input);
    for (const auto& [name, value] : settings) node.text(5, attribute_message(name, value));
    const auto [known, is_new] = emitted_.try_emplace(node.text(4, op).bytes);
    if (is_new) out_.text(1, node.text(2, known->second = fresh()).bytes);
    return known->second;
  }

  Name tensor(const Tensor& value) {
    const Name name = fresh();
    out_.text(5, file_.tensor(name, value));
    return name;
  }
  Name number(double value, DType dtype) { return tensor(scalar_tensor(dtype, number_of(value, dtype))); }
  Name list(const Ints& values) { return emit("Constant", {}, {{"value_ints", values}}); }
  Name integer(Int value) { return emit("Constant", {}, {{"value_int", value}}); }

  /// An i64 that broadcasts to a tensor of `rank` axes. `variables` are the indices of a gather.
  Name expression(Expr e, int rank = 0, const std::vector<Name>& variables = {}) {
    std::optional<Name> sum;
    for (const auto& [coefficient, factors] : e.terms()) {
      Name term = integer(coefficient);
      for (const sym::Atom* factor : factors) term = emit("Mul", {term, atom(*factor, rank, variables)});
      sum = sum ? emit("Add", {*sum, term}) : term;
    }
    return sum ? *sum : integer(0);
  }

  Name atom(const sym::Atom& leaf, int rank, const std::vector<Name>& variables) {
    using enum sym::Atom::Kind;
    if (leaf.kind == variable) return variables[leaf.number];
    if (leaf.kind == symbol) return size_of_symbol(leaf);
    if (!leaf.is_derived_size) return computed_atom(leaf, rank, variables);
    if (!derived_sizes_.contains(&leaf)) derived_sizes_.emplace(&leaf, computed_atom(leaf, rank, variables));
    return derived_sizes_.at(&leaf);
  }

  Name computed_atom(const sym::Atom& leaf, int rank, const std::vector<Name>& variables) {
    using enum sym::Atom::Kind;
    std::vector<Name> operands;
    for (const Expr& operand : leaf.operands) operands.push_back(expression(operand, rank, variables));
    if (leaf.kind == coordinate) {
      const Name range = emit("Range", {integer(0), operands[0], integer(1)});
      return leaf.number + 1 == rank ? range : emit("Unsqueeze", {range, list(axes_between(1, rank - leaf.number))});
    }
    if (leaf.kind == mod) return emit("Mod", operands);
    if (leaf.kind == floor_div) return emit("Div", {emit("Sub", {operands[0], emit("Mod", operands)}), operands[1]});
    if (leaf.kind != broadcast) return emit(leaf.kind == min ? "Min" : "Max", operands);
    return std::accumulate(operands.begin() + 1, operands.end(), operands[0],
                           [&](const Name& first, const Name& other) {
                             return emit("Where", {emit("Equal", {first, integer(1)}), other, first});
                           });
  }

  Name size_of_symbol(const sym::Atom& symbol) {
    for (const Value input : graph_.inputs) {
      const Int axis = std::ranges::find(input->shape(), Expr::of(&symbol)) - input->shape().begin();
      if (axis < input->rank()) return emit("Gather", {emit("Shape", {of(input)}), integer(axis)});
    }
    fail("ONNX cannot hold the size '{}', which no input has. Export an artifact instead", symbol.name);
  }

  Name sizes(const Shape& shape) {
    if (shape.empty()) return tensor(Tensor(DType::i64, {0}));
    if (const auto fixed = fixed_sizes(shape)) return list(*fixed);
    std::vector<Name> entries;
    for (const Expr& extent : shape) entries.push_back(emit("Unsqueeze", {expression(extent), list({0})}));
    return emit("Concat", entries, {{"axis", Int{0}}});
  }

  Name reshaped(const Name& x, const Shape& from, const Shape& to) {
    return from == to ? x : emit("Reshape", {x, sizes(to)}, {{"allowzero", Int{1}}});
  }
  Name reshaped(Value x, const Shape& to) { return reshaped(of(x), x->shape(), to); }

  /// `x` has the shape `from`, and `order` lists the axes of `shape` that it spans.
  Name spread(Name x, const Shape& from, const Shape& shape, const Ints& order) {
    Shape stored;
    Shape sparse(shape.size(), 1);
    for (const Int axis : order) stored.push_back(sparse[axis] = shape[axis]);
    if (std::ranges::is_sorted(order)) {
      x = reshaped(x, from, sparse);
    } else {
      Ints permutation = axes_between(0, std::ssize(order));
      std::ranges::sort(permutation, {}, [&](Int i) { return order[i]; });
      Shape turned;
      for (const Int i : permutation) turned.push_back(stored[i]);
      x = reshaped(emit("Transpose", {reshaped(x, from, stored)}, {{"perm", permutation}}), turned, sparse);
    }
    return sparse == shape ? x : emit("Expand", {x, sizes(shape)});
  }

  Name offsets(Value data, const Exprs& index, const Shape& shape, const std::vector<Name>& variables = {}) {
    return emit("Expand",
                {expression(flatten(index, data->shape()), static_cast<int>(shape.size()), variables), sizes(shape)});
  }

  Name view_of_node(const Node& node) {
    const Value x = node.input(0);
    const View how = view_of(&node);
    if (how.guards.empty()) {
      if (const auto order = dense_order(recombine(flatten(how.index, x->shape())), node.shape(), x->elements()))
        return spread(of(x), x->shape(), node.shape(), *order);
      const auto order = how.inverse
                             ? dense_order(recombine(flatten(*how.inverse, node.shape())), x->shape(), x->elements())
                             : std::nullopt;
      if (order) {
        Ints permutation = *order;
        for (Int axis = 0; axis < x->rank(); ++axis) {
          if (std::ranges::count(*order, axis) == 0) permutation.push_back(axis);
        }
        return emit("Reshape", {emit("Transpose", {of(x)}, {{"perm", permutation}}), sizes(node.shape())},
                    {{"allowzero", Int{1}}});
      }
    }
    Name data = reshaped(x, {x->elements()});
    Name where = offsets(x, how.index, node.shape());
    if (!how.guards.empty())
      data = emit("Concat", {data, emit("Unsqueeze", {number(how.fill, x->dtype()), list({0})})}, {{"axis", Int{0}}});
    for (const Expr& guard : how.guards)
      where = emit("Where", {emit("Less", {expression(guard, node.rank()), integer(0)}), integer(-1), where});
    return emit("Gather", {data, where});
  }

  Name indexed(const Node& node, std::size_t first_index) {
    std::vector<Name> variables;
    for (const Expr& extent : node.get<Exprs>("extents")) {
      const Name& given = of(node.input(first_index + variables.size()));
      variables.push_back(
          emit("Where", {emit("Less", {given, integer(0)}), emit("Add", {given, expression(extent)}), given}));
    }
    return offsets(node.input(0), node.get<Exprs>("index"), node.get<Exprs>("shape"), variables);
  }

  Name scatter_of(const Node& node) {
    const Shape flat{node.input(1)->elements()};
    const Scalar* combine = node.find<Scalar>("op");
    const Name result = emit("ScatterElements",
                             {reshaped(node.input(0), {node.elements()}),
                              reshaped(indexed(node, 2), node.input(1)->shape(), flat), reshaped(node.input(1), flat)},
                             {{"reduction", std::string(combine ? info_of(*combine).name : "none")}});
    return reshaped(result, {node.elements()}, node.shape());
  }

  Name map_of(const Node& node, const std::vector<Name>& operands) {
    using enum Scalar;
    static const std::map<Scalar, std::string> special{{eq, "Equal"},     {lt, "Less"},     {le, "LessOrEqual"},
                                                       {select, "Where"}, {bit_not, "Not"}, {bit_and, "And"},
                                                       {bit_or, "Or"},    {bit_xor, "Xor"}};
    const Scalar op = node.get<Scalar>("op");
    if (op == cast) return emit("Cast", operands, {{"to", onnx::element_type_of(node.dtype())}});
    if (op == ne) return emit("Not", {emit("Equal", operands)});
    if (op == rem) return emit("Mod", operands, {{"fmod", Int{1}}});
    if (op == bitcast || op == shift_left || op == shift_right) refuse(node, info_of(op).name);
    const bool is_on_bits = info_of(op).domain == Domain::bits && node.dtype() != DType::boolean;
    return emit(special.contains(op) ? (is_on_bits ? "Bitwise" : "") + special.at(op) : capitalized(op), operands);
  }

  static std::string capitalized(Scalar op) {
    std::string name(info_of(op).name);
    name[0] = static_cast<char>(std::toupper(name[0]));
    return name;
  }

  Name product_of(const Node& node) {
    const Value lhs = node.input(0);
    const Value rhs = node.input(1);
    const Int batch = node.get<Int>("batch_axes");
    const Shape front = part(node.shape(), 0, batch);
    const Expr rows = sym::product(part(node.shape(), batch, node.rank() - 1));
    const Expr depth = sym::product(part(rhs->shape(), batch, rhs->rank() - 1));
    const Name result = emit("MatMul", {reshaped(lhs, joined(front, {rows, depth})),
                                        reshaped(rhs, joined(front, {depth, node.extent(-1)}))});
    return reshaped(result, joined(front, {rows, node.extent(-1)}), node.shape());
  }

  Name conv_of(const Node& node, std::vector<Name> operands) {
    const Exprs padding = joined(node.get<Exprs>("before"), node.get<Exprs>("after"));
    Settings settings{{"strides", node.get<Ints>("strides")},
                      {"dilations", node.get<Ints>("dilations")},
                      {"group", node.get<Int>("groups")}};
    if (const auto pads = fixed_sizes(padding); pads && std::ranges::min(*pads) >= 0) {
      settings["pads"] = *pads;
    } else {
      operands[0] = emit("Pad", {operands[0], sizes(padding), "", list(axes_between(2, node.rank()))});
    }
    return emit("Conv", operands, settings);
  }

  Name translate(const Node& node) {
    std::vector<Name> operands;
    for (const Value input : node.inputs) operands.push_back(of(input));
    if (node.is(op::constant)) return tensor(node.get<Tensor>("value"));
    if (node.is(op::index))
      return emit("Expand", {expression(node.get<Exprs>("value").front(), node.rank()), sizes(node.shape())});
    if (node.is(op::contiguous)) return operands[0];
    if (node.is(op::map)) return map_of(node, operands);
    if (node.is(op::view)) return view_of_node(node);
    if (node.is(op::concat)) return emit("Concat", operands, {{"axis", node.get<Int>("axis")}});
    if (node.is(op::gather))
      return emit("Gather", {reshaped(node.input(0), {node.input(0)->elements()}), indexed(node, 1)});
    if (node.is(op::scatter)) return scatter_of(node);
    if (node.is(op::contract) && !node.find<DType>("dtype")) return product_of(node);
    if (node.is(op::conv)) return conv_of(node, operands);
    if (node.is(op::softmax)) return emit("Softmax", operands);
    if (node.is(op::cumulative) && node.get<Scalar>("op") == Scalar::add)
      return emit("CumSum", {operands[0], integer(-1)});
    if (node.is(op::batch_norm) && operands.size() > 3)
      return emit("BatchNormalization", operands, {{"epsilon", static_cast<float>(node.get<double>("epsilon"))}});
    if (!node.is(op::reduce)) refuse(node, node.op->name);
    const Scalar combine = node.get<Scalar>("op");
    const std::string kind = combine == Scalar::add ? "Sum" : combine == Scalar::mul ? "Prod" : capitalized(combine);
    return emit("Reduce" + kind, {operands[0], list(axes_between(node.rank(), node.input(0)->rank()))},
                {{"keepdims", Int{0}}});
  }

  [[noreturn]] static void refuse(const Node& node, std::string_view what) {
    fail("{}: this {} cannot be written as ONNX. Export an artifact instead", node.source, what);
  }

  const Graph& graph_;
  OnnxFile& file_;
  Message out_;
  std::vector<Name> names_;
  std::map<std::string, Name> emitted_;
  sym::AtomMap<Name> derived_sizes_;
  int count_ = 0;
};

}  // namespace

void write_as_onnx(const std::filesystem::path& path, const Graph& graph) {
  if (!graph.states.empty())
    fail("ONNX cannot hold the state '{}'. Export an artifact instead", name_of(graph.states.front().current));
  const Graph plain =
      passes::simplify(decompose(passes::expand_attention(graph), {&op::conv, &op::softmax, &op::batch_norm}));
  OnnxFile file(path, 0);
  const std::string content = GraphWriter(plain, file).write();
  file.write(Message()
                 .integer(1, ir_version)
                 .text(2, "Ferrule")
                 .text(7, content)
                 .text(8, Message().integer(2, opset).bytes)
                 .bytes);
}

}  // namespace ferrule::train
