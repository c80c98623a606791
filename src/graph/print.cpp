#include "graph/text.hpp"

namespace ferrule::ir {
namespace {

struct AttributeText {
  std::string operator()(Int value) const { return std::to_string(value); }
  std::string operator()(double value) const { return fmt::format("real({})", value); }
  std::string operator()(const std::string& value) const { return sym::quoted(value); }
  std::string operator()(DType value) const { return std::string(name_of(value)); }
  std::string operator()(Scalar value) const { return std::string(info_of(value).name); }
  std::string operator()(const Ints& list) const { return fmt::format("({})", fmt::join(list, ", ")); }
  std::string operator()(const Exprs& list) const { return fmt::format("[{}]", fmt::join(list, ", ")); }
  std::string operator()(const Subgraph& graph) const { return fmt::format("{{\n{}}}", print(*graph)); }
  std::string operator()(const Tensor& tensor) const {
    std::string text = fmt::format("{}[{}](", name_of(tensor.dtype()), fmt::join(tensor.shape(), ", "));
    if (tensor.size() > max_printed_elements) return text + "...)";
    for (Int i = 0; i < tensor.size(); ++i) {
      const Number value = element(tensor, i);
      if (i > 0) text += ", ";
      text += tensor.dtype() == DType::f64 ? fmt::to_string(value.real)
              : is_float(tensor.dtype())   ? fmt::to_string(static_cast<float>(value.real))
                                           : fmt::to_string(value.integer);
    }
    return text + ")";
  }
};

std::string line_of(const Node& node) {
  std::vector<std::string> operands;
  for (const Value input : node.inputs) operands.push_back(fmt::format("%{}", input->id));
  std::vector<std::string> attributes;
  for (const auto& [name, value] : node.attributes)
    attributes.push_back(name + "=" + std::visit(AttributeText{}, value));
  return fmt::format("%{} = {}({}) {{{}}} : {}{}\n", node.id, node.op->name, fmt::join(operands, ", "),
                     fmt::join(attributes, ", "), to_string(node.type),
                     node.source.empty() ? "" : " from " + sym::quoted(node.source));
}

}  // namespace

std::string print(const Graph& graph) {
  std::string text = fmt::format("{}{} {}\n", text_magic, text_version, sym::quoted(graph.name));
  for (const Node& node : graph.nodes()) text += line_of(node);
  for (const Value input : graph.inputs) text += fmt::format("input %{}\n", input->id);
  for (const auto& [name, value] : graph.outputs) text += fmt::format("output {} %{}\n", sym::quoted(name), value->id);
  for (const auto& [current, next] : graph.states) text += fmt::format("state %{} %{}\n", current->id, next->id);
  for (const auto& [nonnegative, message, source] : graph.requirements) {
    text += fmt::format("require {} {} {}\n", nonnegative, sym::quoted(message), sym::quoted(source));
  }
  return text;
}

}  // namespace ferrule::ir
