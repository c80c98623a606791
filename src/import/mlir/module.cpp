#include "import/mlir/module.hpp"

#include <algorithm>
#include <charconv>
#include <ranges>
#include <set>

#include "import/mlir/values.hpp"

namespace ferrule::mlir {
namespace {

using onnx::AttributeProto;
using onnx::GraphProto;
using onnx::NodeProto;
using onnx::ValueInfoProto;
using Attributes = std::vector<AttributeProto>;

constexpr Text bytecode_magic = "ML\xefR";
// The text names no opset. An op that follows an older one says so in its name, as `SqueezeV11` does.
constexpr Int newest_opset = 25;
constexpr Int max_results = 1 << 16;

/// Removes an attribute, and gives it. It is empty if there is none.
AttributeProto extract(Attributes& attributes, Text name) {
  const auto found = std::ranges::find(attributes, name, &AttributeProto::name);
  if (found == attributes.end()) return {};
  AttributeProto taken = std::move(*found);
  attributes.erase(found);
  return taken;
}

/// Undoes the dialect's own names for ops.
void restore_op(NodeProto& node) {
  static const std::map<Text, Text> renamed{{"MaxPoolSingleOut", "MaxPool"},
                                            {"BatchNormalizationInferenceMode", "BatchNormalization"}};
  if (node.op_type == "Custom") {
    node.op_type = extract(node.attributes, "function_name").text.value_or("Custom");
    node.domain = extract(node.attributes, "domain_name").text.value_or("");
    if (node.domain == "ai.onnx") node.domain = "";
    for (const Text hint : {"output_element_type", "shape_infer_pattern", "inputs_for_infer"})
      extract(node.attributes, hint);
    return;
  }
  if (renamed.contains(node.op_type)) node.op_type = renamed.at(node.op_type);
  const std::size_t mark = node.op_type.find_last_not_of("0123456789");
  if (mark == Text::npos || node.op_type[mark] != 'V' || mark + 1 == node.op_type.size()) return;
  std::from_chars(node.op_type.begin() + mark + 1, node.op_type.end(), node.opset);
  node.op_type = node.op_type.substr(0, mark);
}

class ModuleReader {
 public:
  ModuleReader(Text text, std::deque<std::string>& kept) : in_(text), values_(in_, kept) {}

  GraphProto entry() {
    skip_aliases();
    const bool has_module = in_.accept("module");
    if (has_module) {
      if (in_.peek() == '@') in_.word();
      if (in_.accept("attributes")) values_.dictionary();
      in_.expect("{");
    }
    std::map<Text, GraphProto> functions;
    Text chosen = "@main_graph";
    while (in_.peek() != '}' && in_.peek() != '\0' && in_.peek() != '#') {
      if (in_.accept("func.func") || in_.accept("func")) {
        GraphProto graph = function();
        functions[graph.name] = std::move(graph);
        continue;
      }
      GraphProto outside;
      operation(outside, 0);
      for (NodeProto& node : outside.nodes) {
        if (node.op_type != "EntryPoint") in_.refuse("onnx.{} is outside any function", node.op_type);
        chosen = extract(node.attributes, "func").text.value_or(chosen);
      }
    }
    if (has_module) in_.expect("}");
    skip_aliases();
    if (in_.peek() != '\0') in_.refuse("there is more text after the module");
    if (functions.size() != 1 && !functions.contains(chosen)) in_.refuse("there is no function {}", chosen);
    return std::move(functions.size() == 1 ? functions.begin()->second : functions.at(chosen));
  }

 private:
  /// `#name = loc(...)`
  void skip_aliases() {
    while (in_.peek() == '#') {
      in_.word();
      in_.expect("=");
    }
  }

  void define(const std::string& id, Text name) {
    if (!names_.emplace(id, name).second) in_.refuse("{} is defined twice", id.substr(0, id.find('#')));
  }

  Text use() {
    if (in_.peek() != '%') in_.expect("%");
    std::string id(in_.word());
    const auto found = names_.find(id + (in_.peek() == '#' ? std::string(in_.word()) : "#0"));
    if (found == names_.end()) in_.refuse("{} is not defined", id);
    return found->second;
  }

  struct Declared {
    std::string id;
    ValueInfoProto type;
  };

  /// A type, with the names that its attributes give to the value and to its sizes.
  ValueInfoProto named_type() {
    ValueInfoProto type = values_.type();
    Attributes attributes = values_.dictionary();
    type.name = extract(attributes, "onnx.name").text.value_or("");
    // As in "0:batch,1:sequence".
    for (const auto entry : std::views::split(extract(attributes, "onnx.dim_params").text.value_or(""), ',')) {
      std::size_t axis = 0;
      const char* colon = std::from_chars(entry.data(), entry.data() + entry.size(), axis).ptr;
      const char* end = entry.data() + entry.size();
      if (type.shape && axis < type.shape->size() && colon < end) (*type.shape)[axis].symbol = {colon + 1, end};
    }
    return type;
  }

  std::vector<Declared> arguments() {
    std::vector<Declared> list;
    if (!in_.accept("(")) return list;
    in_.list(")", [&] {
      std::string id(in_.word());
      in_.expect(":");
      list.push_back({std::move(id), named_type()});
    });
    return list;
  }

  void declare(GraphProto& graph, std::vector<Declared> list) {
    for (auto& [id, type] : list) {
      if (type.name.empty()) type.name = values_.keep(id);
      define(id + "#0", type.kind == "none" ? "" : type.name);
      if (type.kind != "none") graph.inputs.push_back(type);
    }
  }

  GraphProto function() {
    for (const Text visibility : {"public", "private"}) in_.accept(visibility);
    GraphProto graph{.name = values_.keep(std::string(in_.word()))};
    std::vector<Declared> inputs = arguments();
    std::vector<ValueInfoProto> results;
    if (in_.accept("->"))
      in_.accept("(") ? in_.list(")", [&] { results.push_back(named_type()); }) : results.push_back(values_.type());
    Attributes attributes = in_.accept("attributes") ? values_.dictionary() : Attributes();
    const std::vector<Text> input_names = extract(attributes, "input_names").texts;
    const std::vector<Text> output_names = extract(attributes, "output_names").texts;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      Text& name = inputs[i].type.name;
      if (name.empty()) name = i < input_names.size() ? input_names[i] : values_.keep(inputs[i].id.substr(1));
    }
    in_.expect("{");
    names_.clear();
    declare(graph, std::move(inputs));
    body(graph, 0);
    if (graph.outputs.size() != results.size())
      in_.refuse("{} declares {} results, and returns {}", graph.name, results.size(), graph.outputs.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      Text& name = results[i].name;
      if (name.empty()) name = i < output_names.size() ? output_names[i] : values_.keep(fmt::format("output{}", i));
      if (name != graph.outputs[i].name)
        graph.nodes.push_back(
            {.name = name, .op_type = "Identity", .inputs = {graph.outputs[i].name}, .outputs = {name}});
    }
    graph.outputs = results;
    return graph;
  }

  void body(GraphProto& graph, int depth) {
    while (!in_.accept("}")) operation(graph, depth);
  }

  std::shared_ptr<GraphProto> region(int depth) {
    if (depth > onnx::max_nesting) in_.refuse("regions nest deeper than the limit of {}", onnx::max_nesting);
    const auto outside = names_;
    auto graph = std::make_shared<GraphProto>();
    in_.expect("{");
    if (in_.peek() == '^') {
      in_.word();
      declare(*graph, arguments());
      in_.expect(":");
    }
    body(*graph, depth);
    names_ = outside;
    return graph;
  }

  std::vector<std::string> result_ids() {
    std::vector<std::string> ids;
    if (in_.peek() != '%') return ids;
    in_.list("=", [&] {
      const Text id = in_.word();
      Int count = 1;
      if (const Text digits = in_.accept(":") ? in_.number() : "1";
          std::from_chars(digits.begin(), digits.end(), count).ptr != digits.end() || count > max_results) {
        in_.refuse("'{}' is no count of results up to {}", digits, max_results);
      }
      for (Int i = 0; i < count; ++i) ids.push_back(fmt::format("{}#{}", id, i));
    });
    return ids;
  }

  /// The form that every op has: `(operands) <{attributes}> (regions) {attributes} : (types) -> types`.
  std::vector<ValueInfoProto> generic_form(NodeProto& node, int depth) {
    in_.expect("(");
    in_.list(")", [&] { node.inputs.push_back(use()); });
    if (in_.accept("<")) {
      node.attributes = values_.dictionary();
      in_.expect(">");
    }
    if (int count = 0; in_.accept("(")) {
      in_.list(")", [&] {
        const Text name = node.op_type != "If" ? "body" : count++ == 0 ? "then_branch" : "else_branch";
        node.attributes.push_back({.name = name, .graph = region(depth + 1)});
      });
    }
    std::ranges::move(values_.dictionary(), std::back_inserter(node.attributes));
    for (const Text token : {":", "("}) in_.expect(token);
    in_.list(")", [&] { values_.type(); });
    in_.expect("->");
    std::vector<ValueInfoProto> types;
    in_.accept("(") ? in_.list(")", [&] { types.push_back(values_.type()); }) : types.push_back(values_.type());
    return types;
  }

  std::vector<ValueInfoProto> short_constant(NodeProto& node) {
    node.attributes = values_.dictionary();
    if (in_.accept(":")) return {values_.type()};
    node.attributes.emplace_back(values_.attribute()).name = "value";
    return {{}};
  }

  void short_return(NodeProto& node) {
    if (in_.peek() != '%') return;
    in_.list(":", [&] { node.inputs.push_back(use()); });
    do values_.type();
    while (in_.accept(","));
  }

  void operation(GraphProto& graph, int depth) {
    const std::vector<std::string> ids = result_ids();
    const bool is_generic = in_.peek() == '"';
    const Text name = values_.keep(is_generic ? in_.string() : std::string(in_.word()));
    const bool returns = name == "return" || name == "func.return" || name == "onnx.Return" || name == "onnx.Yield";
    if (!returns && (!name.starts_with("onnx.") || (!is_generic && name != "onnx.Constant"))) {
      in_.refuse("'{}' is no op of the ONNX dialect in its quoted form", name);
    }
    NodeProto node{.name = values_.keep(fmt::format("line {}", in_.line())),
                   .op_type = name.substr(name.find('.') + 1)};
    if (returns) {
      if (is_generic) {
        generic_form(node, depth);
      } else {
        short_return(node);
      }
      for (const Text value : node.inputs) graph.outputs.push_back({value});
      return;
    }
    const std::vector<ValueInfoProto> types = is_generic ? generic_form(node, depth) : short_constant(node);
    if (types.size() != ids.size())
      in_.refuse("{} has {} results, and {} types for them", name, ids.size(), types.size());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      node.outputs.push_back(types[i].kind == "none" ? "" : values_.keep(ids[i]));
      define(ids[i], node.outputs.back());
    }
    if (node.op_type == "NoValue") return;

    node.name = extract(node.attributes, "onnx_node_name").text.value_or(node.name);
    // The dialect's notes, which are no attributes of the op.
    std::erase_if(node.attributes, [](const AttributeProto& attribute) {
      return attribute.name.find('.') != Text::npos || attribute.name == "input_names" ||
             attribute.name == "output_names";
    });
    if (const auto location = node.op_type == "Constant" ? extract(node.attributes, "location").text : std::nullopt;
        location && !types.empty()) {
      const Int offset = extract(node.attributes, "offset").integer.value_or(0);
      const Text tensor =
          values_.external_tensor(types[0], *location, offset, extract(node.attributes, "size").integer);
      node.attributes.push_back({.name = "value", .tensor = tensor});
    }
    for (std::vector<Text>* list : {&node.inputs, &node.outputs}) {
      while (!list->empty() && list->back().empty()) list->pop_back();
    }
    restore_op(node);
    graph.nodes.push_back(std::move(node));
  }

  Scanner in_;
  ValueReader values_;
  /// For each value in scope, as "%id#position", its name in the graph. That of an omitted operand is empty.
  std::map<std::string, Text> names_;
};

}  // namespace

bool looks_like_mlir(std::string_view text) {
  // An ONNX file starts with the byte 8, which is none of these.
  Scanner in(text);
  return text.starts_with(bytecode_magic) || in.accept("module") || in.accept("func.func") ||
         text.starts_with("#loc") || in.accept("\"builtin.module\"") || text.starts_with("//");
}

onnx::ModelProto parse_module(std::string_view text, std::optional<std::filesystem::path> directory) {
  if (text.starts_with(bytecode_magic)) fail("this is MLIR bytecode, and Ferrule reads only the text form");
  const auto kept = std::make_shared<std::deque<std::string>>();
  return {.bytes = {.owner = kept},
          .directory = std::move(directory),
          .graph = ModuleReader(text, *kept).entry(),
          .opsets = {{"", newest_opset}}};
}

}  // namespace ferrule::mlir
