// Nearly every op prints as operands and `key = value` pairs, and then its types. So one loop reads them all, and a
// table gives the keys their generic names. Loops and reductions have a syntax of their own.
#include <algorithm>

#include "import/stablehlo/parser.hpp"

namespace ferrule::stablehlo {
namespace {

using Text = std::string_view;

/// The key of a value that is printed without one is its position among those.
std::string generic_name(Text op, Text key) {
  static const std::map<std::pair<Text, Text>, Text> names{
      {{"func.call", "0"}, "callee"},
      {{"stablehlo.broadcast", "sizes"}, "broadcast_sizes"},
      {{"stablehlo.broadcast_in_dim", "dims"}, "broadcast_dimensions"},
      {{"stablehlo.compare", "0"}, "comparison_direction"},
      {{"stablehlo.compare", "1"}, "compare_type"},
      {{"stablehlo.composite", "0"}, "name"},
      {{"stablehlo.concatenate", "dim"}, "dimension"},
      {{"stablehlo.constant", "0"}, "value"},
      {{"stablehlo.convolution", "lhs_dilate"}, "lhs_dilation"},
      {{"stablehlo.convolution", "pad"}, "padding"},
      {{"stablehlo.convolution", "reverse"}, "window_reversal"},
      {{"stablehlo.convolution", "rhs_dilate"}, "rhs_dilation"},
      {{"stablehlo.convolution", "stride"}, "window_strides"},
      {{"stablehlo.custom_call", "0"}, "call_target_name"},
      {{"stablehlo.dynamic_broadcast_in_dim", "dims"}, "broadcast_dimensions"},
      {{"stablehlo.dynamic_iota", "dim"}, "iota_dimension"},
      {{"stablehlo.dynamic_slice", "sizes"}, "slice_sizes"},
      {{"stablehlo.fft", "length"}, "fft_length"},
      {{"stablehlo.fft", "type"}, "fft_type"},
      {{"stablehlo.get_dimension_size", "dim"}, "dimension"},
      {{"stablehlo.iota", "dim"}, "iota_dimension"},
      {{"stablehlo.pad", "high"}, "edge_padding_high"},
      {{"stablehlo.pad", "interior"}, "interior_padding"},
      {{"stablehlo.pad", "low"}, "edge_padding_low"},
      {{"stablehlo.reverse", "dims"}, "dimensions"},
      {{"stablehlo.transpose", "dims"}, "permutation"}};
  const auto found = names.find({op, key});
  return std::string(found == names.end() ? key : found->second);
}

void add_attribute(Operation& op, Text key, Attribute value) {
  value.name = generic_name(op.name, key);
  op.attributes.push_back(std::move(value));
}

}  // namespace

void Parser::custom_form(Operation& op) {
  if (op.name == "return" || op.name == "call") op.name = "func." + op.name;
  if (op.name == "stablehlo.while") return while_form(op);
  if (op.name == "stablehlo.reduce") return reduce_form(op);
  if (op.name == "func.return" || op.name == "stablehlo.return") {
    if (in_.peek() != '%') return;
    in_.list(":", [&] { op.operands.push_back(use()); });
    return custom_types(op);
  }
  const bool has_known_syntax = op.name.starts_with("stablehlo.") || op.name.starts_with("chlo.") ||
                                op.name == "func.call" || op.name == "sdy.sharding_constraint";
  // The importer then refuses it by name, together with the others.
  if (!has_known_syntax) return in_.skip_line();
  custom_parts(op);
}

void Parser::custom_parts(Operation& op) {
  int unnamed = 0;
  const auto add_unnamed = [&](Attribute value) { add_attribute(op, std::to_string(unnamed++), std::move(value)); };
  while (!in_.accept(":")) {
    const char next = in_.peek();
    if (in_.accept("(")) {
      // A composite may have regions, as in the generic form.
      if (op.name == "stablehlo.composite" && in_.peek() == '{')
        in_.list(")", [&] { op.regions.push_back(region({})); });
      continue;
    }
    if (in_.accept(",") || in_.accept(")")) continue;
    if (next == '%') {
      op.operands.push_back(use());
    } else if (op.name == "chlo.scan" && in_.accept("attributes")) {
      std::ranges::move(read_dictionary(in_), std::back_inserter(op.attributes));
    } else if (next == '{' && op.name == "chlo.scan") {
      op.regions.push_back(region({}));
    } else if (next == '{') {
      std::ranges::move(read_dictionary(in_), std::back_inserter(op.attributes));
    } else if (next == '[' && op.name == "stablehlo.slice") {
      slice_ranges(op);
    } else if (next == '<') {
      in_.skip_group();
    } else if (Attribute value = read_attribute(in_); op.name == "stablehlo.constant") {
      op.result_types = {value.type};
      return add_unnamed(std::move(value));
    } else if (in_.accept("=")) {
      custom_attribute(op, value.text);
    } else {
      add_unnamed(std::move(value));
    }
  }
  custom_types(op);
}

void Parser::custom_attribute(Operation& op, Text key) {
  if (key == "dim_numbers") return add_attribute(op, "dimension_numbers", read_layouts(in_));
  Attribute value = read_attribute(in_);
  if (key == "window") {
    for (const Attribute& field : value.items) add_attribute(op, field.name, field);
  } else if (key == "batching_dims" || key == "contracting_dims") {
    const Text role = key.substr(0, key.find('_'));
    add_attribute(op, fmt::format("lhs_{}_dimensions", role), std::move(value));
    in_.expect("x");
    add_attribute(op, fmt::format("rhs_{}_dimensions", role), read_attribute(in_));
  } else if (const std::size_t split = value.text.find('m'); key == "format" && split != Text::npos && split > 0) {
    // As in `e5m10`.
    add_attribute(op, "exponent_bits", {.text = value.text.substr(1, split - 1)});
    add_attribute(op, "mantissa_bits", {.text = value.text.substr(split + 1)});
  } else {
    add_attribute(op, key, std::move(value));
  }
}

// [start:limit, start:limit:stride]
void Parser::slice_ranges(Operation& op) {
  Attribute starts;
  Attribute limits;
  Attribute strides;
  in_.expect("[");
  in_.list("]", [&] {
    starts.items.push_back({.text = std::string(in_.number())});
    in_.expect(":");
    limits.items.push_back({.text = std::string(in_.number())});
    strides.items.push_back({.text = std::string(in_.accept(":") ? in_.number() : "1")});
  });
  add_attribute(op, "start_indices", std::move(starts));
  add_attribute(op, "limit_indices", std::move(limits));
  add_attribute(op, "strides", std::move(strides));
}

// Without an arrow, the results have the last types of the list.
void Parser::custom_types(Operation& op) {
  std::vector<TensorType> types = read_types(in_);
  while (in_.accept(",")) types.push_back(read_type(in_));
  if (in_.accept("->")) {
    types = read_types(in_);
  } else if (types.size() > op.results.size()) {
    types.erase(types.begin(), types.end() - std::ssize(op.results));
  }
  op.result_types = std::move(types);
}

// (%argument = %initial, ...) : types cond { ... } do { ... }
void Parser::while_form(Operation& op) {
  std::vector<Declared> arguments;
  in_.expect("(");
  in_.list(")", [&] {
    arguments.push_back({.id = in_.word()});
    in_.expect("=");
    op.operands.push_back(use());
  });
  for (Declared& argument : arguments) {
    in_.expect(op.result_types.empty() ? ":" : ",");
    argument.type = op.result_types.emplace_back(read_type(in_));
  }
  if (in_.accept("attributes")) read_dictionary(in_);
  for (const Text keyword : {"cond", "do"}) {
    in_.expect(keyword);
    op.regions.push_back(region(arguments));
  }
}

// (%x init: %zero), ... [applies op] across dimensions = [...] : types [reducer(%lhs: type, %rhs: type) ... { ... }]
void Parser::reduce_form(Operation& op) {
  ValueIds initial;
  do {
    in_.expect("(");
    op.operands.push_back(use());
    for (const Text token : {"init", ":"}) in_.expect(token);
    initial.push_back(use());
    in_.expect(")");
  } while (in_.accept(","));
  std::ranges::copy(initial, std::back_inserter(op.operands));
  const std::string applied(in_.accept("applies") ? in_.word() : "");
  in_.expect("across");
  custom_parts(op);

  if (!applied.empty()) {
    TensorType scalar = op.result_types.empty() ? TensorType() : op.result_types.front();
    scalar.shape.clear();
    const ValueId lhs = value_count_++;
    const ValueId rhs = value_count_++;
    const ValueId result = value_count_++;
    const Operation step{applied, {lhs, rhs}, {result}, {scalar}, {}, {}, "", op.line, op.column};
    op.regions.push_back({{{lhs, scalar}, {rhs, scalar}}, {step}, {result}});
    return;
  }
  std::vector<Declared> arguments;
  std::vector<Declared> right_sides;
  in_.expect("reducer");
  while (in_.accept("(")) {
    arguments.push_back(declared());
    in_.expect(",");
    right_sides.push_back(declared());
    in_.expect(")");
  }
  std::ranges::move(right_sides, std::back_inserter(arguments));
  op.regions.push_back(region(std::move(arguments)));
}

}  // namespace ferrule::stablehlo
