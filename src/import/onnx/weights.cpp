#include "import/onnx/weights.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/check.hpp"
#include "base/scalar.hpp"
#include "import/onnx/wire.hpp"

namespace ferrule::onnx {
namespace {

/// What PyTorch's exporter says of the values that it writes.
class ExporterNotes {
 public:
  explicit ExporterNotes(const GraphProto& graph) {
    for (const Text info : graph.value_infos) notes_[find_field(info, 1).value_or("")] = metadata_in(info, 4);
    notes_folding_ = std::ranges::any_of(notes_, [](const auto& each) { return each.second.contains(folded_key); });
    if (!graph.metadata.contains(signature_key)) return;
    // Each parameter has a line such as "p_fc_bias: PARAMETER target='fc.bias'".
    const Text signature = graph.metadata.at(signature_key);
    for (std::size_t at = 0; (at = signature.find("PARAMETER", at)) != Text::npos; ++at) {
      const std::size_t target = signature.find("target='", at);
      if (target == Text::npos) break;
      const Text rest = signature.substr(signature.find('\'', target) + 1);
      parameters_.insert(rest.substr(0, rest.find('\'')));
    }
  }

  bool marks_as_constant(Text name) const {
    if (parameters_.empty() || parameters_.contains(name)) return false;
    const Metadata notes = notes_.contains(name) ? notes_.at(name) : Metadata();
    if (notes.contains(kind_key)) return notes.at(kind_key) != "PARAMETER";
    // A transposed weight is folded too. The note is a list of quoted names.
    if (notes.contains(folded_key)) {
      return std::ranges::none_of(parameters_, [&](Text parameter) {
        return notes.at(folded_key).find(fmt::format("'{}'", parameter)) != Text::npos;
      });
    }
    // The exporter numbers its own constants. So it does folded weights, which only later versions note.
    return notes_folding_ && name.starts_with("val_");
  }

 private:
  static constexpr Text signature_key = "pkg.torch.export.ExportedProgram.graph_signature";
  static constexpr Text kind_key = "pkg.torch.export.graph_signature.InputSpec.kind";
  static constexpr Text folded_key = "pkg.onnxscript.optimizer.folded_from";

  std::map<Text, Metadata> notes_;
  std::unordered_set<Text> parameters_;
  bool notes_folding_ = false;
};

std::unordered_set<Text> running_statistics_of(const GraphProto& graph) {
  constexpr std::size_t first_statistic = 3;
  std::unordered_set<Text> names;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->op_type == "BatchNormalization" && node->inputs.size() > first_statistic)
      names.insert(node->inputs.begin() + first_statistic, node->inputs.end());
    if (node->op_type == "Cast" && !node->outputs.empty() && names.contains(node->outputs.front()))
      names.insert(node->inputs.begin(), node->inputs.end());
  }
  return names;
}

}  // namespace

Names possible_weights_of(const ModelProto& model) {
  // For each of these ops, its inputs from this position on.
  const std::map<Text, std::size_t> settings{
      {"Clip", 1},     {"DequantizeLinear", 1},  {"Dropout", 1}, {"OneHot", 1}, {"Pad", 1},
      {"Pow", 1},      {"QuantizeLinear", 1},    {"Range", 0},   {"Resize", 1}, {"RotaryEmbedding", 1},
      {"Upsample", 1}, {"NonMaxSuppression", 0}, {"STFT", 1}};
  std::unordered_set<Text> is_setting;
  for (const NodeProto& node : model.graph.nodes) {
    const auto first = settings.find(node.op_type);
    if (first == settings.end() || first->second >= node.inputs.size()) continue;
    is_setting.insert(node.inputs.begin() + static_cast<Int>(first->second), node.inputs.end());
  }
  TensorReader reader(model);
  Names names;
  for (const auto& [name, message, is_sparse] : model.graph.initializers) {
    if (is_sparse || is_setting.contains(name)) continue;
    const Tensor value = reader.read(message);
    if (contains(Domain::floats, value.dtype()) && !value.shape().empty() && value.size() > 0) names.emplace_back(name);
  }
  return names;
}

Names weights_of(const ModelProto& model) {
  Names names = possible_weights_of(model);
  try {
    const ExporterNotes notes(model.graph);
    const std::unordered_set<Text> statistics = running_statistics_of(model.graph);
    std::erase_if(names, [&](Text name) { return notes.marks_as_constant(name) && !statistics.contains(name); });
  } catch (const protozero::exception&) {
    fail("a value_info in the model is damaged");
  }
  return names;
}

}  // namespace ferrule::onnx
