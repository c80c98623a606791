// A user's definition builds a graph of its own, which is then copied into the model. So the values that it sees stay
// valid for as long as it keeps them.
#include "builder/custom_ops.hpp"

#include <mutex>

#include "builder/access.hpp"
#include "ferrule/custom_op.hpp"

namespace ferrule {
namespace {

using detail::Access;

struct Registry {
  std::mutex mutex;
  onnx::CustomOps ops;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

OpAttribute attribute_of(onnx::Call& call, onnx::Text name, const onnx::AttributeProto& proto) {
  if (proto.graph) fail("the attribute '{}' is a graph, which a registered op cannot take", name);
  if (proto.integer) return call.integer(name);
  if (proto.real) return call.real(name);
  if (proto.text) return std::string(call.text(name));
  if (!proto.reals.empty()) return call.reals(name);
  if (!proto.texts.empty()) {
    const std::vector<onnx::Text> texts = call.texts(name);
    return std::vector<std::string>(texts.begin(), texts.end());
  }
  if (!proto.tensor && !proto.sparse_tensor) return call.integers(name);
  // The model's own bytes are read-only, and may be misaligned.
  return copy_of(call.tensor(name));
}

onnx::Item convert(onnx::Call& call, const OpDefinition& definition) {
  OpCall request;
  const auto& state = Access::state(request.graph);
  state->builder.reserve_fresh_symbols(call.b.fresh_symbols().size());
  ir::Values copies;
  for (std::size_t i = 0; i < call.input_count(); ++i) {
    request.inputs.emplace_back();
    if (!call.has(i)) continue;
    copies.push_back(call.input(i));
    request.inputs.back() = Access::value(state, input(state->builder, std::to_string(i), call.input(i)->type));
  }
  for (const auto& [name, proto] : call.attributes())
    request.attributes.emplace(name, attribute_of(call, name, *proto));

  const std::vector<Value> results = definition(request);
  call.b.reserve_fresh_symbols(state->builder.fresh_symbols().size());
  const ir::Graph& built = state->builder.graph();
  if (built.inputs.size() != copies.size() || !built.results().empty()) {
    fail("its definition declares an input, an output or a state");
  }
  for (const ir::Requirement& requirement : built.requirements) {
    call.b.require(requirement.nonnegative, requirement.message);
  }
  while (copies.size() < built.nodes().size()) {
    const ir::Node& node = built.nodes()[copies.size()];
    ir::Values operands;
    for (const ir::Value operand : node.inputs) operands.push_back(copies[operand->id]);
    copies.push_back(call.b.add(*node.op, operands, node.attributes));
  }
  if (results.empty()) fail("its definition gives no result");
  onnx::Items outputs;
  for (const Value& result : results) {
    if (Access::state(result) != state) fail("its definition gives a value of another graph");
    outputs.emplace_back(copies[Access::node(result)->id]);
  }
  return call.set_all(outputs);
}

}  // namespace

void register_op(const std::string& name, OpDefinition definition) {
  if (name.empty() || name.starts_with("::") || name.ends_with("::")) {
    fail("an op is named 'Name' or 'domain::Name', not '{}'", name);
  }
  if (!definition) fail("the definition of {} is empty", name);
  const std::scoped_lock lock(registry().mutex);
  registry().ops[name] = [definition = std::move(definition)](onnx::Call& call) { return convert(call, definition); };
}

void unregister_op(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  if (registry().ops.erase(name) == 0) fail("no op '{}' is registered", name);
}

onnx::CustomOps detail::registered_ops() {
  const std::scoped_lock lock(registry().mutex);
  return registry().ops;
}

}  // namespace ferrule
