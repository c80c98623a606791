#include <algorithm>

#include "import/onnx/importer.hpp"
#include "ops/host.hpp"

namespace ferrule::onnx {
namespace {

template <class T>
T typed(Text name, const std::optional<T>& value, const char* expected) {
  if (!value) fail("the attribute '{}' must be {}", name, expected);
  return *value;
}

template <class T>
std::optional<std::vector<T>> as_list(const AttributeProto& attribute, const std::vector<T>& list) {
  const std::size_t items = attribute.integers.size() + attribute.reals.size() + attribute.texts.size();
  const bool is_single = attribute.integer || attribute.real || attribute.text || attribute.tensor || attribute.graph;
  return items == list.size() && !is_single ? std::optional(list) : std::nullopt;
}

Exprs read_once(Importer& importer, Builder& b, Value x, bool is_signed) {
  if (const auto known = importer.knowledge.integers(x)) return *known;
  // Symbols that a region defines mean nothing outside it.
  const std::pair key(b.local(x), is_signed);
  if (!importer.read_sizes.contains(key)) importer.read_sizes[key] = is_signed ? read_integers(b, x) : read_sizes(b, x);
  return importer.read_sizes[key];
}

}  // namespace

Call::Call(Importer& importer, const Scope& scope, const NodeProto& node, Items inputs, Int opset)
    : b(scope.builder), opset(opset), importer_(importer), scope_(scope), node_(node), inputs_(std::move(inputs)) {
  for (const AttributeProto& attribute : node.attributes) {
    if (attribute.reference.empty()) {
      attributes_[attribute.name] = &attribute;
    } else if (scope.caller_attributes && scope.caller_attributes->contains(attribute.reference)) {
      attributes_[attribute.name] = scope.caller_attributes->at(attribute.reference);
    }
  }
}

const Item& Call::item(std::size_t i) const {
  static const Item absent;
  asked_inputs_ = std::max(asked_inputs_, i + 1);
  return i < inputs_.size() ? inputs_[i] : absent;
}

Value Call::input(std::size_t i) const {
  if (!item(i).value) fail("input {} {}", i, has(i) ? "must be a tensor, not a sequence or a map" : "is missing");
  return item(i).value;
}

Values Call::inputs() const {
  Values values;
  for (std::size_t i = 0; i < std::max<std::size_t>(inputs_.size(), 1); ++i) values.push_back(input(i));
  return values;
}

void Call::replace_input(std::size_t i, Item input) {
  inputs_.resize(std::max(inputs_.size(), i + 1));
  inputs_[i] = std::move(input);
}

void Call::replace_attribute(AttributeProto attribute) {
  const AttributeProto& kept = replaced_attributes_.emplace_back(std::move(attribute));
  attributes_[kept.name] = &kept;
}

std::optional<Tensor> Call::known(Value x) const { return importer_.knowledge.tensor(x); }
std::optional<Exprs> Call::known_integers(Value x) const { return importer_.knowledge.integers(x); }
Exprs Call::signed_sizes(Value x) const { return read_once(importer_, b, x, true); }

Exprs Call::sizes(Value x) const {
  Exprs list = read_once(importer_, b, x, false);
  for (const Expr& size : list) b.require(size, fmt::format("{} cannot be a size", size));
  return list;
}

Tensor Call::fixed(Value x) const {
  if (const auto tensor = known(x)) return *tensor;
  importer_.demand({x}, {}, b.source());
}

Int Call::fixed(Expr size) const {
  if (const auto number = size.constant()) return *number;
  importer_.demand({}, {size.leaves().begin(), size.leaves().end()}, b.source());
}

Ints Call::fixed_integers(Value x) const {
  if (is_float(x->dtype())) fail("expected integers, not {}", to_string(x->type));
  const Tensor tensor = fixed(x);
  Ints list;
  for (Int i = 0; i < tensor.size(); ++i) list.push_back(element(tensor, i).integer);
  return list;
}

std::vector<double> Call::fixed_reals(Value x) const {
  const Tensor tensor = fixed(x);
  std::vector<double> list;
  for (Int i = 0; i < tensor.size(); ++i) list.push_back(to_double(element(tensor, i), tensor.dtype()));
  return list;
}

const AttributeProto* Call::attribute(Text name, bool is_required) {
  used_.insert(name);
  if (has_attribute(name)) return attributes_.at(name);
  if (is_required) fail("the attribute '{}' is missing", name);
  return nullptr;
}

Int Call::integer(Text name, std::optional<Int> otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? found->integer : otherwise, "an integer");
}

double Call::real(Text name, std::optional<double> otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? found->real : otherwise, "a float");
}

Text Call::text(Text name, std::optional<Text> otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? found->text : otherwise, "a string");
}

Text Call::choice(Text name, std::initializer_list<Text> accepted) {
  const Text value = text(name, *accepted.begin());
  if (std::ranges::count(accepted, value) == 0) {
    fail("the attribute '{}' is '{}', and must be one of {}", name, value, fmt::join(accepted, ", "));
  }
  return value;
}

Ints Call::integers(Text name, const std::optional<Ints>& otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? as_list(*found, found->integers) : otherwise, "a list of integers");
}

std::vector<double> Call::reals(Text name, const std::optional<std::vector<double>>& otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? as_list(*found, found->reals) : otherwise, "a list of floats");
}

std::vector<Text> Call::texts(Text name, const std::optional<std::vector<Text>>& otherwise) {
  const auto* found = attribute(name, !otherwise);
  return typed(name, found ? as_list(*found, found->texts) : otherwise, "a list of strings");
}

Tensor Call::tensor(Text name) {
  const auto* found = attribute(name, true);
  if (found->sparse_tensor) return importer_.tensors.read_sparse(*found->sparse_tensor);
  return importer_.tensors.read(typed(name, found->tensor, "a tensor"));
}

Item Call::constant_attribute(Text name) {
  const auto& message = attribute(name, true)->tensor;
  const auto strings = message ? importer_.string_constant(b, *message) : std::nullopt;
  return strings ? *strings : constant(b, tensor(name));
}

Int Call::code_of(Text string) const { return importer_.strings.code_of(string); }

const GraphProto& Call::graph(Text name) {
  const auto* found = attribute(name, true);
  if (!found->graph) fail("the attribute '{}' must be a graph", name);
  return *found->graph;
}

void Call::set(std::size_t i, Item output) { outputs_[i] = std::move(output); }

Item Call::set_all(const Items& outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) set(i, outputs[i]);
  return outputs.empty() ? Item() : outputs.front();
}

Items Call::call_graph(Builder& builder, const GraphProto& body, const Items& arguments) const {
  return call_loop_body(builder, body, arguments, nullptr);
}

Items Call::call_loop_body(Builder& builder, const GraphProto& body, const Items& arguments, Value iteration) const {
  if (arguments.size() != body.inputs.size())
    fail("its subgraph takes {} inputs, not {}", body.inputs.size(), arguments.size());
  const std::string source = builder.source();
  Scope inner{builder,       &scope_,          scope_.opsets, scope_.caller_attributes,
              scope_.prefix, scope_.depth + 1, iterations(),  scope_.copies * unrolled_trips_};
  if (iteration) inner.iterations.push_back(iteration);
  Items results = importer_.convert_graph(std::move(inner), body, arguments);
  builder.set_source(source);
  return results;
}

bool Call::unrolls(Int trips) {
  if (trips < 1 || trips > importer_.options.unroll_limit / scope_.copies) return false;
  unrolled_trips_ = trips;
  return true;
}

const Values& Call::iterations() const { return scope_.iterations; }
const Rng& Call::rng() const { return importer_.options.rng; }
bool Call::is_for_training() const { return importer_.options.is_for_training; }
Int Call::next_random_stream() const { return importer_.random_streams++; }
Builder& Call::top_builder() const { return importer_.builder; }

Items Call::finish(Item first) {
  for (const auto& [name, value] : attributes_) {
    if (!used_.contains(name)) fail("the attribute '{}' is not supported", name);
  }
  for (std::size_t i = asked_inputs_; i < inputs_.size(); ++i) {
    if (has(i)) fail("input {} is not supported at this opset", i);
  }
  outputs_[0] = std::move(first);
  Items outputs(output_count());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!wants(i)) continue;
    if (!outputs_.contains(i)) fail("output {} is not supported", i);
    outputs[i] = outputs_[i];
    if (outputs[i].value) outputs[i].value = importer_.knowledge.canonical(b, outputs[i].value);
  }
  return outputs;
}

}  // namespace ferrule::onnx
