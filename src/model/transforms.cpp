#include "ferrule/transforms.hpp"

#include <algorithm>

#include "base/spelling.hpp"
#include "builder/access.hpp"
#include "compiler/pipeline.hpp"
#include "loader/source.hpp"
#include "ops/params.hpp"
#include "ops/rules.hpp"
#include "transforms/tape.hpp"

namespace ferrule {
namespace {

using detail::Access;
using ir::Values;

bool is_real(ir::Value value) { return contains(Domain::floats, value->dtype()); }

/// A model, copied into a new graph that has its inputs and states.
struct Copy {
  explicit Copy(const ir::Graph& graph)
      : result(graph.name), b(Access::state(result)->builder), arguments(declare_arguments_of(b, graph)) {
    const Values results = inlined(b, graph, arguments);
    auto next = results.begin();
    for (const auto& [name, value] : graph.outputs) outputs.push_back({name, *next++});
    for (std::size_t i = 0; i < graph.states.size(); ++i) b.set_next(b.graph().states[i].current, *next++);
    for (const ir::Value input : b.graph().inputs) inputs.push_back({name_of(input), input});
  }

  void keep_outputs() {
    for (const auto& [name, value] : outputs) b.declare_output(name, value);
  }

  Graph result;
  ir::Builder& b;
  Values arguments;
  std::vector<ir::Output> inputs;
  std::vector<ir::Output> outputs;
};

const ir::Output& named(const std::vector<ir::Output>& all, const std::string& name, const char* plural) {
  const auto found = std::ranges::find(all, name, &ir::Output::name);
  if (found != all.end()) return *found;
  Names known;
  for (const ir::Output& each : all) known.push_back(each.name);
  fail<OptionError>("the model has no '{}'. {}", name, suggestion(name, known, plural));
}

/// Those with these names, or by default those of floating-point type that `is_default` accepts.
std::vector<ir::Output> chosen(const std::vector<ir::Output>& all, const Names& names, const char* plural,
                               bool (*is_default)(ir::Value) = is_real) {
  std::vector<ir::Output> found;
  for (const std::string& name : names) {
    const ir::Value value = found.emplace_back(named(all, name, plural)).value;
    if (!is_real(value)) fail<OptionError>("'{}' is {}, which has no derivative", name, to_string(value->type));
  }
  if (names.empty()) std::ranges::copy_if(all, std::back_inserter(found), is_default, &ir::Output::value);
  if (found.empty()) fail<OptionError>("the model has no floating-point {} to differentiate", plural);
  return found;
}

Values values_of(const std::vector<ir::Output>& list) {
  Values values;
  for (const ir::Output& each : list) values.push_back(each.value);
  return values;
}

/// A size that depends on data is not known when the run starts. The input has one of its own, which must turn out
/// equal.
ir::Value cotangent_input(ir::Builder& b, const std::string& name, const ir::Type& type) {
  ir::Type fed = type;
  for (std::size_t axis = 0; axis < fed.shape.size(); ++axis) {
    const auto decides = [&](const Expr& symbol) { return type.shape[axis].depends_on(symbol); };
    if (std::ranges::none_of(b.fresh_symbols(), decides)) continue;
    fed.shape[axis] = sym::symbol(fmt::format("{}:{}", name, axis));
    b.unify(fed.shape[axis], type.shape[axis], fmt::format("'{}' must have the shape of its output", name));
  }
  return with_shape(b, input(b, name, fed), type.shape);
}

/// Initializers among `names` become params.
ir::Graph imported(const Source& source, const CompileOptions& options, const Names& names, bool with_weights = false) {
  detail::LoadedSource loaded(source, options);
  loaded.outlive_call();
  loaded.keeps_gradients = true;
  for (const std::string& name : with_weights ? loaded.weight_names() : loaded.possible_weight_names()) {
    if (with_weights || std::ranges::count(names, name) > 0) loaded.import_options.params.insert(name);
  }
  return compiler::raised_first(loaded.import_whole(), options);
}

}  // namespace

Graph grad(const Source& source, const GradOptions& how, const CompileOptions& options) {
  Copy model(transforms::prepared(imported(source, options, how.wrt, how.wrt.empty()), true));
  ir::Builder& b = model.b;
  const auto sources = chosen(model.inputs, how.wrt, "inputs and weights");
  const auto outputs = chosen(model.outputs, how.of, "outputs");
  Values cotangents;
  for (const auto& [name, value] : outputs) {
    if (!how.takes_cotangents && value->elements() != 1) {
      fail<OptionError>("the output '{}' is {}, not one number. Choose another with `of`, or ask for cotangents", name,
                        to_string(value->type));
    }
    cotangents.push_back(how.takes_cotangents ? cotangent_input(b, "cotangent_" + name, value->type)
                                              : full(b, value->shape(), 1, value->dtype()));
  }
  const Values gradients = transforms::pull_back(b, values_of(outputs), cotangents, values_of(sources));
  if (how.keeps_outputs) model.keep_outputs();
  for (std::size_t i = 0; i < sources.size(); ++i)
    b.declare_output("grad_" + sources[i].name,
                     gradients[i] ? gradients[i] : transforms::zeros_like(b, sources[i].value));
  return model.result;
}

Graph jvp(const Source& source, const Names& wrt, const CompileOptions& options) {
  Copy model(transforms::prepared(imported(source, options, wrt), false));
  ir::Builder& b = model.b;
  const auto sources = chosen(model.inputs, wrt, "inputs", [](ir::Value x) { return is_real(x) && !is_param(x); });
  const auto outputs = chosen(model.outputs, {}, "outputs");
  Values tangents;
  for (const auto& [name, value] : sources) tangents.push_back(input(b, "tangent_" + name, value->type));
  const Values derivatives = transforms::push_forward(b, values_of(outputs), values_of(sources), tangents);
  model.keep_outputs();
  for (std::size_t i = 0; i < outputs.size(); ++i) b.declare_output("tangent_" + outputs[i].name, derivatives[i]);
  return model.result;
}

Graph vmap(const Source& source, const std::map<std::string, Int>& axes, const std::optional<Dim>& size,
           const CompileOptions& options) {
  Names names;
  for (const auto& [name, axis] : axes) names.push_back(name);
  const ir::Graph graph = transforms::prepared(imported(source, options, names), false);
  std::vector<ir::Output> inputs;
  std::set<std::string> symbols;
  for (const ir::Value input : graph.inputs) {
    inputs.push_back({name_of(input), input});
    for (const sym::Atom* symbol : symbols_of(*input)) symbols.insert(symbol->name);
  }
  for (const std::string& name : names) named(inputs, name, "inputs");
  std::string symbol = "mapped";
  for (int number = 2; symbols.contains(symbol); ++number) symbol = fmt::format("mapped{}", number);
  const Expr count = size ? Access::expression(*size) : sym::symbol(symbol);

  Graph result(graph.name);
  ir::Builder& b = Access::state(result)->builder;
  std::vector<transforms::Mapped> arguments;
  for (const auto& [name, leaf] : inputs) {
    if (axes.empty() ? is_param(leaf) : !axes.contains(name)) {
      b.declare_input(arguments.emplace_back(transforms::Mapped{b.add(ir::op::input, {}, leaf->attributes)}).value);
      continue;
    }
    const int axis = ir::checked_axis(axes.empty() ? 0 : axes.at(name), leaf->rank() + 1);
    ir::Type type = leaf->type;
    type.shape.insert(type.shape.begin() + axis, count);
    arguments.push_back({move_axis(b, input(b, name, type), axis, 0), true});
  }
  if (std::ranges::none_of(arguments, &transforms::Mapped::has_axis))
    fail<OptionError>("the model has no input to map over");
  for (const ir::State& state : graph.states)
    b.declare_state(
        arguments.emplace_back(transforms::Mapped{b.add(ir::op::input, {}, state.current->attributes)}).value);

  const std::vector<transforms::Mapped> results = map_over(b, graph, arguments, count);
  auto next = results.begin();
  for (const auto& [name, value] : graph.outputs) b.declare_output(name, with_axis(b, *next++, count));
  for (std::size_t i = 0; i < graph.states.size(); ++i, ++next) {
    const ir::Value state = b.graph().states[i].current;
    if (next->has_axis) fail("vmap cannot update the state '{}' from a mapped input", name_of(state));
    b.set_next(state, next->value);
  }
  return result;
}

}  // namespace ferrule
