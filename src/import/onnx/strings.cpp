#include "import/onnx/strings.hpp"

#include <algorithm>
#include <set>

#include "base/check.hpp"

namespace ferrule::onnx {

Strings::Strings(const ModelProto& model) : sorted_{"", unused_label} {
  const auto add = [&](const std::vector<Text>& list) { sorted_.insert(sorted_.end(), list.begin(), list.end()); };
  const auto add_tensor = [&](Text message) {
    if (const auto tensor = strings_in(message)) add(tensor->second);
  };
  const auto add_attribute = [&](const AttributeProto& attribute, bool may_be_data) {
    if (attribute.tensor) add_tensor(*attribute.tensor);
    if (!may_be_data && attribute.name.find("string") == Text::npos) return;
    add(attribute.texts);
    if (attribute.text) add({*attribute.text});
  };
  // ONNX has "string" in the name of each attribute that holds strings as data. A function's may have any name.
  std::set<Text> functions;
  for (const FunctionProto& function : model.functions) {
    functions.insert(function.body.name);
    for (const AttributeProto& attribute : function.defaults) add_attribute(attribute, true);
  }
  for_each_graph(model, [&](const GraphProto& graph) {
    for (const InitializerProto& initializer : graph.initializers) {
      if (!initializer.is_sparse) add_tensor(initializer.message);
    }
    for (const NodeProto& node : graph.nodes) {
      for (const AttributeProto& attribute : node.attributes)
        add_attribute(attribute, functions.contains(node.op_type));
    }
  });
  std::ranges::sort(sorted_);
  sorted_.erase(std::unique(sorted_.begin(), sorted_.end()), sorted_.end());
}

Int Strings::code_of(Text string) const {
  const auto found = std::ranges::lower_bound(sorted_, string);
  ensure(found != sorted_.end() && *found == string, "a string of the model has no code");
  return found - sorted_.begin();
}

void refuse_text() {
  fail(
      "strings can be moved, compared and looked up, but text is not processed. Run this model in ONNX Runtime with "
      "Ferrule's plugin (ferrule.ort), which leaves such nodes to ONNX Runtime");
}

}  // namespace ferrule::onnx
