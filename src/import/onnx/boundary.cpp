#include "import/onnx/boundary.hpp"

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "import/onnx/import.hpp"
#include "import/onnx/ops/vocabulary.hpp"
#include "import/onnx/strings.hpp"

namespace ferrule::onnx {
namespace {

using Json = nlohmann::ordered_json;

enum ListCarrier : std::uint8_t { all_elements, all_ranks, all_sizes, presence };
enum MapCarrier : std::uint8_t { map_values, map_keys };

bool is_map(const ValueInfoProto& info) { return info.kind == "map"; }
/// An optional tensor is a list of one or none.
bool is_list(const ValueInfoProto& info) { return !is_map(info) && (info.is_sequence || info.is_optional); }
bool has_strings(const ValueInfoProto& info) {
  return info.element_type == string_type || info.key_type == string_type;
}
DType stored_type(Int element_type) { return element_type == string_type ? DType::i64 : dtype_of(element_type); }

Shape declared_shape(const ValueInfoProto& info) {
  Shape shape;
  for (const auto& [size, symbol] : info.shape.value_or(std::vector<DimensionProto>{})) {
    const bool is_named = !symbol.empty() && symbol != "?" && symbol != "None" && symbol != "-1";
    const std::string name = is_named ? std::string(symbol) : fmt::format("{}:{}", info.name, shape.size());
    shape.push_back(size && *size >= 0 ? Expr(*size) : sym::symbol(name));
  }
  return shape;
}

/// Outputs may leave their element type out.
ValueInfoProto with_element_type(ValueInfoProto info) {
  info.element_type = std::max<Int>(info.element_type, 1);
  return info;
}

/// The rank of each element. A length that `dim_binding` fixes leaves nothing to decide if the rank is declared.
Ints ranks_of(Call& call, const ValueInfoProto& info) {
  const Value given = call.input(all_ranks);
  const auto length = given->extent(0).constant();
  if (length == 0) return {};
  if (!length || !info.shape || call.known(given)) return call.fixed_integers(given);
  const Int rank = std::ssize(*info.shape);
  for (const Expr& each : call.sizes(given))
    call.b.unify(each, rank, fmt::format("each element must have {} axes, as it is declared", rank));
  return Ints(*length, rank);
}

Values elements_of(Call& call, const ValueInfoProto& info) {
  Builder& b = call.b;
  const Ints ranks = ranks_of(call, info);
  Int axes = 0;
  for (const Int rank : ranks) {
    if (rank < 0 || rank > max_rank) fail("an element cannot have {} axes", rank);
    axes += rank;
  }
  b.unify(call.input(all_sizes)->extent(0), axes, "its sizes must be as many as its ranks add up to");
  const Exprs sizes = axes == 0 ? Exprs() : call.sizes(slice(b, call.input(all_sizes), 0, 0, axes));
  const Shape declared = declared_shape(info);
  std::vector<Shape> shapes;
  Exprs counts;
  for (Int first = 0; const Int rank : ranks) {
    Shape& shape = shapes.emplace_back(part(sizes, first, first + rank));
    first += rank;
    for (Int axis = 0; axis < rank && rank == std::ssize(declared); ++axis) {
      if (!declared[axis].constant()) continue;
      b.unify(shape[axis], declared[axis], fmt::format("each element must have the shape {}", declared));
      shape[axis] = declared[axis];
    }
    counts.push_back(sym::product(shape));
  }
  const Exprs starts = sym::running_sums(counts);
  b.unify(call.input(all_elements)->extent(0), starts.back(), "its elements must fill its shapes");
  Values elements;
  for (std::size_t i = 0; i < shapes.size(); ++i)
    elements.push_back(reshape(b, slice(b, call.input(all_elements), 0, starts[i], counts[i]), shapes[i]));
  return elements;
}

Values packed_list(Builder& b, const ValueInfoProto& info, const Item& item) {
  const Values elements = item.value ? Values{item.value} : item.sequence;
  const DType dtype = elements.empty() ? stored_type(with_element_type(info).element_type) : elements[0]->dtype();
  Values flat{full(b, {0}, 0, dtype)};
  Exprs ranks;
  Exprs sizes;
  for (const Value element : elements) {
    flat.push_back(flattened(b, element));
    ranks.emplace_back(element->rank());
    sizes = joined(std::move(sizes), element->shape());
  }
  const Value is_present = full(b, {item.kind == Item::Kind::absent ? 0 : 1}, 1, DType::boolean);
  return {concat(b, flat, 0), vector_of(b, ranks), vector_of(b, sizes), is_present};
}

void check_declaration(const ValueInfoProto& info, const Item& item) {
  using enum Item::Kind;
  const auto name_of_kind = [](Item::Kind kind, bool is_sequence) {
    if (kind == map) return is_sequence ? "a sequence of maps" : "a map";
    if (kind == absent) return "an empty optional";
    return is_sequence ? "a sequence" : "a tensor";
  };
  if (item.kind == absent && info.is_optional) return;
  const Text declared = name_of_kind(is_map(info) ? map : tensor, info.is_sequence);
  const Text found = name_of_kind(item.kind, item.kind == map ? item.map.values->rank() > 1 : item.kind == sequence);
  if (found != declared) fail("it is {}, and is not declared as one", found);
  const bool is_empty = item.kind == sequence && item.sequence.empty();
  if ((item.holds_strings != (info.element_type == string_type) && !is_empty) ||
      item.map.has_string_keys != (info.key_type == string_type)) {
    fail("it is declared {} strings, which is not what its node gives", has_strings(info) ? "with" : "without");
  }
}

/// Those values that are more than a numeric tensor.
Json descriptions_of(const std::vector<const ValueInfoProto*>& infos, bool& needs_strings) {
  Json list = Json::array();
  for (const ValueInfoProto* info : infos) {
    if (!is_map(*info) && !is_list(*info) && !has_strings(*info)) continue;
    needs_strings |= has_strings(*info);
    const auto type_name = [](Int type) { return type == string_type ? "string" : name_of(dtype_of(type)); };
    Json shape = Json::array();
    for (const Expr& size : declared_shape(*info))
      shape.push_back(size.constant() ? Json(*size.constant()) : Json(size.atom()->name));
    list.push_back({{"name", info->name},
                    {"optional", info->is_optional},
                    {"sequence", info->is_sequence},
                    {"keys", is_map(*info) ? Json(type_name(info->key_type)) : Json()},
                    {"dtype", type_name(with_element_type(*info).element_type)},
                    {"shape", shape}});
  }
  return list;
}

}  // namespace

std::vector<const ValueInfoProto*> fed_inputs(const ModelProto& model) {
  std::unordered_set<Text> initialized;
  for (const auto& initializer : model.graph.initializers) initialized.insert(initializer.name);
  std::vector<const ValueInfoProto*> infos;
  for (const ValueInfoProto& info : model.graph.inputs) {
    if (!initialized.contains(info.name)) infos.push_back(&info);
  }
  return infos;
}

std::vector<Port> carriers_of(const ValueInfoProto& info) {
  if (info.kind != "tensor" && !is_map(info)) fail("its type, which holds a {}, is not supported", info.kind);
  const auto named = [&](Text suffix) { return fmt::format("{}:{}", info.name, suffix); };
  const auto size = [&](Text suffix) { return sym::symbol(named(suffix)); };
  const std::string name(info.name);
  const DType dtype = stored_type(info.element_type);
  if (is_map(info)) {
    if (info.is_optional) fail("an optional map is not supported");
    const Shape maps = info.is_sequence ? Shape{size("length")} : Shape{};
    return {{name, {dtype, joined(maps, {size("entries")})}}, {named("keys"), {DType::i64, {size("entries")}}}};
  }
  if (!is_list(info)) return {{name, {dtype, declared_shape(info)}}};
  std::vector<Port> ports{{name, {dtype, {size("elements")}}},
                          {named("ranks"), {DType::i64, {size("length")}}},
                          {named("sizes"), {DType::i64, {size("axes")}}}};
  if (info.is_optional && info.is_sequence) ports.push_back({named("present"), {DType::boolean, {size("present")}}});
  return ports;
}

Item unpacked(Call& call, const ValueInfoProto& info) {
  Item item = call.item(0);
  if (is_map(info)) {
    item = Item(Map{call.input(map_keys), call.input(map_values), info.key_type == string_type});
  } else if (info.is_sequence) {
    if (info.is_optional && call.fixed(call.input(presence)->extent(0)) == 0) return {};
    item = Item(elements_of(call, info));
  } else if (info.is_optional) {
    const Values elements = elements_of(call, info);
    if (elements.size() > 1) fail("an optional holds one tensor at most, not {}", elements.size());
    item = elements.empty() ? nullptr : elements.front();
  }
  return as_strings_if(info.element_type == string_type, item);
}

std::vector<Output> packed(Builder& b, const ValueInfoProto& info, const Item& item) {
  check_declaration(info, item);
  if (!is_map(info) && !is_list(info)) return {{std::string(info.name), item.value}};
  const Values tensors = is_map(info) ? Values{item.map.values, item.map.keys} : packed_list(b, info, item);
  std::vector<Output> outputs;
  for (const Port& port : carriers_of(with_element_type(info))) outputs.push_back({port.name, tensors[outputs.size()]});
  return outputs;
}

std::vector<Port> declared_inputs(const ModelProto& model) {
  std::vector<Port> ports;
  for (const ValueInfoProto* info : fed_inputs(model)) {
    prefixing_errors(fmt::format("input '{}': ", info->name), [&] {
      ports = joined(std::move(ports), carriers_of(*info));
      if (!is_map(*info) && !is_list(*info) && !info->shape)
        fail("it has no shape. Give it one, with a name for each size that varies");
    });
  }
  return ports;
}

std::vector<Port> declared_outputs(const ModelProto& model) {
  std::vector<Port> ports;
  for (const ValueInfoProto& info : model.graph.outputs) {
    prefixing_errors(fmt::format("output '{}': ", info.name),
                     [&] { ports = joined(std::move(ports), carriers_of(with_element_type(info))); });
  }
  return ports;
}

std::string encoding_of(const ModelProto& model) {
  std::vector<const ValueInfoProto*> results;
  for (const ValueInfoProto& info : model.graph.outputs) results.push_back(&info);
  bool needs_strings = false;
  const Json inputs = descriptions_of(fed_inputs(model), needs_strings);
  const Json outputs = descriptions_of(results, needs_strings);
  if (inputs.empty() && outputs.empty()) return "";
  const Json strings = needs_strings ? Json(Strings(model).all()) : Json::array();
  try {
    return Json{{"inputs", inputs}, {"outputs", outputs}, {"strings", strings}}.dump();
  } catch (const Json::type_error&) {
    fail("one of the model's strings, or the name of an input or an output, is not valid UTF-8");
  }
}

}  // namespace ferrule::onnx
