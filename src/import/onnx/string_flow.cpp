#include "import/onnx/string_flow.hpp"

#include "import/onnx/strings.hpp"

namespace ferrule::onnx {
namespace {

enum class Result : std::uint8_t { strings, converter_decides };
constexpr std::size_t every_input = SIZE_MAX;

struct Flow {
  std::set<std::size_t> data;  ///< The inputs that hold strings if any does.
  Result result = Result::strings;
};

const std::map<Text, Flow>& flows() {
  static const auto table = [] {
    std::map<Text, Flow> all;
    const auto add = [&](const Flow& flow, std::initializer_list<Text> ops) {
      for (const Text op : ops) all[op] = flow;
    };
    add({{0}}, {"Compress",
                "ConcatFromSequence",
                "DepthToSpace",
                "Expand",
                "Flatten",
                "Gather",
                "GatherElements",
                "GatherND",
                "Identity",
                "Optional",
                "OptionalGetElement",
                "Reshape",
                "ReverseSequence",
                "SequenceAt",
                "SequenceErase",
                "Slice",
                "SpaceToDepth",
                "Split",
                "SplitToSequence",
                "Squeeze",
                "Tile",
                "Transpose",
                "Unsqueeze",
                "ai.onnx.ml::ArrayFeatureExtractor"});
    add({{every_input}}, {"Concat", "SequenceConstruct"});
    add({{0, 1}}, {"SequenceInsert"});
    add({{1, 2}}, {"Where"});
    add({{0, 1}, Result::converter_decides}, {"Equal"});
    add({{0}, Result::converter_decides},
        {"Cast", "OptionalHasElement", "SequenceLength", "Shape", "Size", "ai.onnx.ml::CastMap",
         "ai.onnx.ml::CategoryMapper", "ai.onnx.ml::DictVectorizer", "ai.onnx.ml::LabelEncoder",
         "ai.onnx.ml::OneHotEncoder"});
    return all;
  }();
  return table;
}

}  // namespace

bool processes_text(Text op) {
  return op.starts_with("String") || op == "RegexFullMatch" || op == "TfIdfVectorizer" ||
         op == "com.microsoft::Tokenizer" || op == "com.microsoft::MurmurHash3";
}

bool moves_strings(Text op, const Items& inputs) {
  // These hand their operands to their bodies as they are.
  if (op == "Loop" || op == "SequenceMap") return false;
  if (!flows().contains(op)) refuse_text();
  const auto& [data, result] = flows().at(op);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool is_data = data.contains(i) || data.contains(every_input);
    const bool is_empty = inputs[i].kind == Item::Kind::sequence && inputs[i].sequence.empty();
    if (inputs[i].kind == Item::Kind::absent || is_empty || inputs[i].holds_strings == is_data) continue;
    fail("input {} {}", i, is_data ? "must hold strings, as another does" : "cannot hold strings");
  }
  return result == Result::strings;
}

}  // namespace ferrule::onnx
