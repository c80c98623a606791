#include <algorithm>
#include <unordered_set>

#include "import/onnx/boundary.hpp"
#include "import/onnx/importer.hpp"
#include "import/onnx/old_opsets.hpp"
#include "import/onnx/order.hpp"
#include "import/onnx/string_flow.hpp"
#include "ops/params.hpp"

namespace ferrule::onnx {
namespace {

// Functions that call each other twice, and nested unrolled loops, grow exponentially.
constexpr Int max_converted_nodes = 1'000'000;
// A model is compiled again for each value of an input that decides structure, so such an input must be small.
constexpr Int max_deciding_elements = 256;
constexpr std::size_t max_listed_errors = 20;

/// A node inside a subgraph or a function failed, and has been reported.
struct AlreadyReported {};
/// Ends the import at once.
struct TooLarge : ModelError {
  using ModelError::ModelError;
};

void check_nesting(int depth) {
  if (depth > max_nesting) fail<TooLarge>("functions and subgraphs are nested more than {} deep", max_nesting);
}

void check_node_count(Int count) {
  if (count <= max_converted_nodes) return;
  fail<TooLarge>("the model has more than {} nodes once its functions and loops are expanded", max_converted_nodes);
}

const Item& lookup(const Scope& scope, Text name) {
  if (const auto found = scope.items.find(name); found != scope.items.end()) return found->second;
  if (!scope.parent) fail("nothing gives the value '{}'", name);
  return lookup(*scope.parent, name);
}

}  // namespace

Importer::Importer(const ModelProto& model, const ImportOptions& options)
    : options(options), strings(model), builder(std::string(model.graph.name)), tensors(model), model_(model) {
  for (const FunctionProto& function : model.functions) {
    functions_[{function.domain, function.body.name, function.overload}] = &function;
  }
}

Int Importer::count_nodes(const GraphProto& graph, int depth) {
  check_nesting(depth);
  if (node_counts_.contains(&graph)) return node_counts_[&graph];
  Int count = 0;
  for (const NodeProto& node : graph.nodes) {
    const auto function = functions_.find({node.domain, node.op_type, node.overload});
    if (function != functions_.end()) count += count_nodes(function->second->body, depth + 1);
    for (const AttributeProto& attribute : node.attributes) {
      if (attribute.graph) count += count_nodes(*attribute.graph, depth + 1);
    }
    check_node_count(++count);
  }
  return node_counts_[&graph] = count;
}

void Importer::demand(Values values, std::vector<const sym::Atom*> symbols, const std::string& node) const {
  Undecided needs{.node = node};
  const Values& inputs = builder.graph().inputs;
  for (std::unordered_set<Value> seen; !values.empty();) {
    const Value value = values.back();
    values.pop_back();
    if (!seen.insert(value).second) continue;
    if (value->op->is_external) {
      if (std::ranges::count(inputs, value) == 0 || value->elements().range().low > max_deciding_elements) {
        fail("its structure depends on data that is computed during the run");
      }
      needs.inputs.insert(name_of(value));
    }
    values.insert(values.end(), value->inputs.begin(), value->inputs.end());
    symbols = ir::joined(std::move(symbols), symbols_of(*value));
  }
  for (const sym::Atom* symbol : symbols) {
    if (std::ranges::count(builder.fresh_symbols(), Expr::of(symbol)) > 0) {
      // The host reads that size from a tensor, which may in turn follow from inputs.
      const auto read = std::ranges::find_if(read_sizes, [&](const auto& entry) {
        return std::ranges::any_of(entry.second, [&](Expr size) { return size.depends_on(Expr::of(symbol)); });
      });
      if (read == read_sizes.end()) fail("its structure depends on a size that is decided during the run");
      demand({read->first.first}, {}, node);
    }
    needs.symbols.insert(symbol->name);
  }
  if (needs.inputs.empty() && needs.symbols.empty()) fail("its structure depends on a tensor that is too large");
  throw needs;
}

std::optional<Item> Importer::string_constant(Builder& b, Text tensor) const {
  const auto found = strings_in(tensor);
  if (!found) return std::nullopt;
  Ints codes;
  for (const Text string : found->second) codes.push_back(strings.code_of(string));
  return as_strings_if(true, constant(b, i64_tensor(codes, found->first)));
}

Items Importer::call_function(const Scope& scope, const FunctionProto& function, Call& call, const std::string& name) {
  auto attributes = call.attributes();
  for (const auto& entry : attributes) call.ignore(entry.first);
  for (const AttributeProto& fallback : function.defaults) attributes.emplace(fallback.name, &fallback);
  Opsets opsets = function.opsets;
  opsets.insert(model_.opsets.begin(), model_.opsets.end());
  Items arguments;
  for (std::size_t i = 0; i < call.input_count(); ++i) arguments.push_back(call.item(i));
  return convert_graph(
      {scope.builder, nullptr, &opsets, &attributes, name + "/", scope.depth + 1, scope.iterations, scope.copies},
      function.body, arguments);
}

void Importer::convert_node(Scope& scope, const NodeProto& node) {
  check_node_count(++converted_nodes_);
  const std::string name = scope.prefix + display_name(node);
  const std::string op =
      node.domain.empty() ? std::string(node.op_type) : fmt::format("{}::{}", node.domain, node.op_type);
  const Int opset = node.opset > 0                        ? node.opset
                    : scope.opsets->contains(node.domain) ? scope.opsets->at(node.domain)
                                                          : 1;
  scope.builder.set_source(name);
  Item failed;
  failed.kind = Item::Kind::failed;
  Items outputs(node.outputs.size(), failed);
  try {
    const auto function = functions_.find({node.domain, node.op_type, node.overload});
    const auto custom = options.custom_ops.find(op);
    if (function == functions_.end() && custom == options.custom_ops.end() && !converters().contains(op)) {
      if (processes_text(op)) refuse_text();
      if (node.domain == "com.microsoft.nchwc") {
        fail(
            "its weights are in blocks as wide as the vectors of the processor that optimized the model, and the file "
            "does not say how wide. Use the original model, or save it at the level ORT_ENABLE_EXTENDED");
      }
      fail("unknown op. Register it with ferrule.register_op");
    }
    Items inputs;
    for (const Text input : node.inputs) inputs.push_back(input.empty() ? Item() : lookup(scope, input));
    if (std::ranges::count(inputs, Item::Kind::failed, &Item::kind) > 0) throw AlreadyReported();
    const bool has_strings = std::ranges::any_of(inputs, &Item::holds_strings);
    Call call(*this, scope, node, inputs, opset);
    if (custom != options.custom_ops.end()) {
      if (has_strings) refuse_text();
      outputs = call.finish(custom->second(call));
    } else if (function != functions_.end()) {
      outputs = call.finish(call.set_all(call_function(scope, *function->second, call, name)));
    } else {
      if (node.domain.empty()) upgrade_old_node(call);
      const bool passes_strings_on = has_strings && moves_strings(op, inputs);
      outputs = call.finish(converters().at(op)(call));
      for (Item& output : outputs) output.holds_strings |= passes_strings_on;
    }
  } catch (const TooLarge&) {
    throw;
  } catch (const ModelError& error) {
    std::string line = fmt::format("  {} ({}, opset {}): {}.", name, op, opset, error.what());
    if (errors_.empty() || errors_.back() != line) errors_.push_back(std::move(line));
  } catch (const AlreadyReported&) {
    ensure(!errors_.empty(), "a node failed silently");
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (node.outputs[i].empty()) continue;
    scope.items[node.outputs[i]] = outputs[i];
  }
}

Items Importer::convert_graph(Scope scope, const GraphProto& graph, const Items& arguments) {
  check_nesting(scope.depth);
  for (const auto& [name, message, is_sparse] : graph.initializers) {
    scope.builder.set_source(std::string(name));
    if (const auto codes = is_sparse ? std::nullopt : string_constant(scope.builder, message)) {
      scope.items[name] = *codes;
      continue;
    }
    const Tensor value = is_sparse ? tensors.read_sparse(message) : tensors.read(message);
    const bool is_param = scope.depth == 0 && options.params.contains(name);
    scope.items[name] = is_param ? param(builder, std::string(name),
                                         {value.dtype(), Shape(value.shape().begin(), value.shape().end())}, value)
                                 : constant(scope.builder, value);
  }
  std::size_t next = 0;
  for (const ValueInfoProto& input : graph.inputs) {
    if (scope.depth == 0 && scope.items.contains(input.name)) continue;
    scope.items[input.name] = next < arguments.size() ? arguments[next] : Item();
    ++next;
  }
  for (const NodeProto* node : needed_nodes(graph, scope.depth == 0 && options.keeps_unused_nodes))
    convert_node(scope, *node);
  Items results;
  for (const ValueInfoProto& output : graph.outputs) results.push_back(lookup(scope, output.name));
  if (std::ranges::count(results, Item::Kind::failed, &Item::kind) > 0) throw AlreadyReported();
  return results;
}

Items Importer::declare_inputs() {
  const auto bound_size = [&](const sym::Atom& symbol) {
    return options.sizes.contains(symbol.name) ? std::optional<Expr>(options.sizes.at(symbol.name)) : std::nullopt;
  };
  Items arguments;
  for (const ValueInfoProto* info : fed_inputs(model_)) {
    builder.set_source(std::string(info->name));
    Items carriers;
    for (auto [name, type, sizes] : carriers_of(*info)) {
      type.shape = sym::substitute(type.shape, bound_size);
      const Value value = input(builder, name, type);
      carriers.emplace_back(options.fixed_inputs.contains(name) ? constant(builder, options.fixed_inputs.at(name))
                                                                : value);
    }
    const Scope scope{builder};
    const NodeProto node;
    Call call(*this, scope, node, carriers, 0);
    prefixing_errors(fmt::format("input '{}': ", info->name), [&] { arguments.push_back(unpacked(call, *info)); });
  }
  return arguments;
}

ir::Graph Importer::run() {
  count_nodes(model_.graph, 0);
  const Items arguments = declare_inputs();
  Items results;
  try {
    results = convert_graph({.builder = builder, .opsets = &model_.opsets}, model_.graph, arguments);
  } catch (const AlreadyReported&) {
    ensure(!errors_.empty(), "a graph failed silently");
  }
  if (const std::size_t count = errors_.size(); count > 0) {
    if (count > max_listed_errors) {
      errors_.resize(max_listed_errors);
      errors_.push_back(fmt::format("  and {} more", count - max_listed_errors));
    }
    fail("{} node{} cannot be compiled\n{}", count, count == 1 ? "" : "s", fmt::join(errors_, "\n"));
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const ValueInfoProto& info = model_.graph.outputs[i];
    builder.set_source(std::string(info.name));
    const auto carriers =
        prefixing_errors(fmt::format("output '{}': ", info.name), [&] { return packed(builder, info, results[i]); });
    for (const auto& [name, value] : carriers) builder.declare_output(name, value);
  }
  return without_dead_nodes(options.keeps_unused_nodes ? with_unused_as_outputs(builder.graph()) : builder.graph());
}

std::variant<ir::Graph, Undecided> import_model(const ModelProto& model, const ImportOptions& options) {
  try {
    return Importer(model, options).run();
  } catch (const Undecided& needs) {
    return needs;
  }
}

}  // namespace ferrule::onnx
