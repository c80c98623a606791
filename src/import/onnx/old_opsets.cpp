#include "import/onnx/old_opsets.hpp"

#include <cmath>

#include "import/onnx/ops/vocabulary.hpp"

namespace ferrule::onnx {
namespace {

/// The second operand lines up with the first from `axis` on, and not at their ends.
void align_operands(Call& call) {
  const bool broadcasts = call.flag("broadcast");
  const Int rank = call.input(0)->rank();
  const Value y = call.input(1);
  Int axis = call.integer("axis", rank - y->rank());
  if (!broadcasts || y->elements() == 1) return;
  if (axis < 0) axis += rank;
  if (axis < 0 || axis + y->rank() > rank)
    fail("{} does not fit {} from axis {} on", to_string(y->type), to_string(call.input(0)->type), axis);
  call.replace_input(1, reshape(call.b, y, joined(y->shape(), Shape(rank - axis - y->rank(), 1))));
}

/// A vector of slopes has one for each channel.
void align_slopes(Call& call) {
  const Value slopes = call.input(1);
  if (slopes->rank() == 1 && call.input(0)->rank() > 1)
    call.replace_input(1, along(call.b, slopes, 1, call.input(0)->rank()));
}

void number_cast_type(Call& call) {
  // In the order of TensorProto.DataType.
  constexpr auto names = std::to_array<Text>({"UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32",
                                              "INT64", "STRING", "BOOL", "FLOAT16", "DOUBLE", "UINT32", "UINT64"});
  // Exporters wrote the number before the schema did.
  if (!call.has_attribute("to") || call.attributes().at("to")->integer) return;
  const auto* found = std::ranges::find(names, call.text("to"));
  if (found == names.end()) fail("the attribute 'to' is '{}', which is no element type", call.text("to"));
  call.replace_attribute({.name = "to", .integer = found - names.begin()});
}

void make_power_whole(Call& call) {
  const double p = call.real("p", 2);
  if (p != std::floor(p) || std::abs(p) > INT32_MAX) fail("the attribute 'p' is {}, and must be a whole number", p);
  call.replace_attribute({.name = "p", .integer = static_cast<Int>(p)});
}

void repeat_one_axis(Call& call) {
  Builder& b = call.b;
  const auto whole = [&](std::size_t i) { return cast(b, scalar_input(call, i), DType::i64); };
  const int axis = checked_axis(call.fixed_integers(whole(2)).front(), call.input(0)->rank());
  call.replace_input(1, vector_of(b, with_extent(Shape(call.input(0)->rank(), 1), axis, call.sizes(whole(1)).front())));
}

void list_scales(Call& call) {
  call.replace_attribute({.name = "scales", .reals = {1, 1, call.real("height_scale"), call.real("width_scale")}});
  if (call.text("mode", "nearest") == "bilinear") call.replace_attribute({.name = "mode", .text = "linear"});
}

void set_dropout_mode(Call& call) {
  if (call.flag("is_test")) return;
  call.replace_input(1, scalar(call.b, call.real("ratio", 0.5), DType::f32));
  call.replace_input(2, scalar(call.b, 1, DType::boolean));
}

struct Change {
  std::set<Text> ops;
  Int opset;  ///< That which made it.
  void (*upgrade)(Call&);
};

const std::vector<Change>& changes() {
  static const std::vector<Change> all{
      {{"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}, 7, align_operands},
      // As in later opsets, the outputs that are asked for tell whether it trains.
      {{"BatchNormalization"}, 7, [](Call& call) { call.ignore("is_test"); }},
      {{"Cast"}, 6, number_cast_type},
      {{"Concat"}, 4, [](Call& call) { call.replace_attribute({.name = "axis", .integer = call.integer("axis", 1)}); }},
      {{"Dropout"}, 7, set_dropout_mode},
      {{"Gemm"}, 7, [](Call& call) { call.ignore("broadcast"); }},
      {{"GlobalLpPool", "LpPool"}, 2, make_power_whole},
      // It only says whether the first output may be left out.
      {{"GRU", "LSTM", "RNN"}, 7, [](Call& call) { call.ignore("output_sequence"); }},
      {{"Pad"}, 2, [](Call& call) { call.replace_attribute({.name = "pads", .integers = call.integers("paddings")}); }},
      {{"PRelu"}, 7, align_slopes},
      {{"Reshape"}, 5, [](Call& call) { call.replace_input(1, integer_vector(call.b, call.integers("shape"))); }},
      {{"Selu"},
       6,
       [](Call& call) {
         call.replace_attribute({.name = "alpha", .real = call.real("alpha", 1.6732)});
         call.replace_attribute({.name = "gamma", .real = call.real("gamma", 1.0507)});
       }},
      {{"Split"},
       2,
       [](Call& call) {
         if (call.has(1)) call.replace_input(1, cast(call.b, call.input(1), DType::i64));
       }},
      {{"Tile"}, 6, repeat_one_axis},
      {{"Upsample"}, 7, list_scales},
  };
  return all;
}

}  // namespace

void upgrade_old_node(Call& call) {
  if (call.opset < 6) call.ignore("consumed_inputs");  // A hint for working in place.
  for (const auto& [ops, opset, upgrade] : changes()) {
    if (call.opset < opset && ops.contains(call.op_type())) upgrade(call);
  }
}

}  // namespace ferrule::onnx
