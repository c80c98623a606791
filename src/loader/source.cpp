#include "loader/source.hpp"

#include <algorithm>

#include "artifact/storage.hpp"
#include "base/spelling.hpp"
#include "builder/access.hpp"
#include "builder/custom_ops.hpp"
#include "compiler/pipeline.hpp"
#include "graph/text.hpp"
#include "import/mlir/module.hpp"
#include "import/stablehlo/import.hpp"
#include "ops/params.hpp"
#include "ops/verify.hpp"

namespace ferrule::detail {
namespace {

void check_binding(const DimBinding& binding, const std::vector<ir::Port>& inputs) {
  std::set<std::string> symbols;
  for (const ir::Port& port : inputs) {
    for (const Expr& extent : joined(port.type.shape, port.sizes)) {
      for (const sym::Atom* symbol : extent.leaves()) symbols.insert(symbol->name);
    }
  }
  for (const auto& [name, size] : binding) {
    if (symbols.contains(name)) continue;
    fail<OptionError>("option 'dim_binding' names '{}', but the model's symbols are: {}", name,
                      symbols.empty() ? "none" : fmt::to_string(fmt::join(symbols, ", ")));
  }
}

/// What a special case must have in common with its graph.
std::string signature_of(const ir::Graph& graph) {
  Names parts;
  const auto add = [&](const char* role, const std::string& name, ir::Value value, bool with_sizes) {
    parts.push_back(fmt::format(
        "{} '{}' ({})", role, name,
        with_sizes ? to_string(value->type) : fmt::format("{}, {} axes", name_of(value->dtype()), value->rank())));
  };
  for (const ir::Value input : graph.inputs) add("input", name_of(input), input, is_param(input));
  for (const ir::State& state : graph.states) add("state", name_of(state.current), state.current, true);
  for (const auto& [name, value] : graph.outputs) {
    if (!name.starts_with(ir::unused_prefix)) add("output", name, value, false);
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

sym::Substitution sizes_from(const DimBinding& binding) {
  return [&binding](const sym::Atom& leaf) {
    const bool is_bound = leaf.kind == sym::Atom::Kind::symbol && binding.contains(leaf.name);
    return is_bound ? std::optional<Expr>(binding.at(leaf.name)) : std::nullopt;
  };
}

std::vector<ir::Port> fed_by_caller(const ir::Graph& graph) {
  ir::Values inputs = graph.inputs;
  std::erase_if(inputs, ir::is_param);
  return ir::ports_of(inputs);
}

void check_initializers(const std::set<std::string, std::less<>>& wanted, const onnx::ModelProto& model) {
  Names known;
  for (const auto& initializer : model.graph.initializers) known.emplace_back(initializer.name);
  for (const std::string& name : wanted) {
    if (std::ranges::count(known, name) > 0) continue;
    fail<OptionError>("the options name the param '{}', which the model lacks. {}", name,
                      suggestion(name, known, "initializers"));
  }
}

ir::Graph with_initial_params(const ir::Graph& graph) {
  return replace_params(graph, [](ir::Builder& b, const ir::Node& param) {
    const Tensor* initial = initial_value(&param);
    if (!initial) fail("the param '{}' has no value. Give it one with param_bindings", name_of(&param));
    return constant(b, *initial);
  });
}

}  // namespace

std::vector<TensorInfo> infos_of(const std::vector<ir::Port>& ports) {
  std::vector<TensorInfo> infos;
  for (const ir::Port& port : ports) infos.push_back({port.name, port.type.dtype, Access::dims(port.type.shape)});
  return infos;
}

LoadedSource::LoadedSource(const Source& source, const CompileOptions& options) : options_(options) {
  import_options.rng = options.rng();
  import_options.keeps_unused_nodes = !options.dce();
  import_options.params.insert(options.params().begin(), options.params().end());
  for (const auto& [name, value] : options.param_bindings()) import_options.params.insert(name);
  for (const auto& [name, value] : options.quant_param_bindings()) import_options.params.insert(name);
  import_options.sizes = options.dim_binding();
  import_options.unroll_limit = options.scan_unroll_max_length();
  import_options.custom_ops = registered_ops();
  if (const auto* built = std::get_if<Graph>(&source)) {
    graph_ = Access::state(*built)->builder.graph();
    special_cases_ = Access::state(*built)->special_cases;
    notes = Access::state(*built)->notes;
  } else {
    const auto* path = std::get_if<std::filesystem::path>(&source);
    const Bytes& bytes = bytes_ = path ? map_file(*path) : Bytes{std::get<std::span<const std::byte>>(source)};
    if (path) prefix_ = path->string() + ": ";
    prefixing_errors(prefix_, [&] {
      if (artifact::looks_like_artifact(bytes.text()))
        fail("it is compiled code, not a model. Open an artifact with `load`");
      constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
      const std::string_view text =
          bytes.text().substr(bytes.text().starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
      if (text.starts_with(ir::text_magic)) {
        graph_ = ir::parse(text, ir::op::named);
        ir::verify(*graph_);
        graph_ = ir::with_indices_in_range(*graph_);
      } else if (stablehlo::looks_like_stablehlo(text)) {
        graph_ = stablehlo::import_module(text);
        is_stablehlo_ = true;
      } else {
        const auto folder = path ? std::optional(std::filesystem::absolute(*path).parent_path()) : std::nullopt;
        is_mlir_ = mlir::looks_like_mlir(text);
        proto_ = is_mlir_ ? mlir::parse_module(text, folder) : onnx::parse_model(bytes, folder);
      }
    });
  }
  if (graph_ && !options.dce()) graph_ = with_unused_as_outputs(*graph_);
  inputs_ = prefixing_errors(prefix_, [&] { return graph_ ? fed_by_caller(*graph_) : declared_inputs(*proto_); });
  if (proto_) check_initializers(import_options.params, *proto_);
  check_binding(import_options.sizes, inputs_);
  for (ir::Port& port : inputs_) {
    port.type.shape = sym::substitute(port.type.shape, sizes_from(import_options.sizes));
    port.sizes = sym::substitute(port.sizes, sizes_from(import_options.sizes));
  }
}

std::variant<ir::Graph, onnx::Undecided> LoadedSource::import(const onnx::Undecided& decided,
                                                              std::span<const Tensor> inputs) const {
  onnx::ImportOptions options = import_options;
  if (!inputs.empty()) {
    const ir::Sizes sizes(inputs_, inputs, {});
    for (const std::string& symbol : decided.symbols) options.sizes[symbol] = sizes.of(sym::symbol(symbol));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (decided.inputs.contains(inputs_[i].name)) options.fixed_inputs[inputs_[i].name] = inputs[i];
    }
  }
  return prefixing_errors(prefix_, [&] {
    auto imported =
        graph_ ? without_dead_nodes(substitute(*graph_, sizes_from(options.sizes))) : import_model(*proto_, options);
    if (auto* graph = std::get_if<ir::Graph>(&imported)) {
      ir::verify(*graph);
      CompileOptions for_passes = options_;
      if (is_stablehlo_ && !keeps_gradients)
        for_passes.scan_unroll_max_length(std::min(options_.scan_unroll_max_length(), stablehlo::max_unrolled_steps));
      *graph = compiler::run_import_passes(*graph, {for_passes, !graph_.has_value(), keeps_gradients});
    } else if (const auto& needs = std::get<onnx::Undecided>(imported); !options.params.empty()) {
      for (const std::string& name : needs.inputs) {
        if (options.params.contains(name))
          fail("'{}' decides the structure of {}, so it cannot be a param", name, needs.node);
      }
    }
    return imported;
  });
}

ir::Graph LoadedSource::import_for(std::span<const Tensor> inputs, onnx::Undecided& decided) const {
  while (true) {
    auto imported = import(decided, inputs);
    if (const auto* graph = std::get_if<ir::Graph>(&imported)) return with_initial_params(*graph);
    auto& more = std::get<onnx::Undecided>(imported);
    const std::size_t before = decided.inputs.size() + decided.symbols.size();
    decided.inputs.merge(more.inputs);
    decided.symbols.merge(more.symbols);
    ensure(decided.inputs.size() + decided.symbols.size() > before, "fixing an input decided nothing");
  }
}

ir::Graph LoadedSource::import_whole() const {
  auto imported = import();
  if (auto* needs = std::get_if<onnx::Undecided>(&imported)) {
    needs->inputs.merge(needs->symbols);
    fail("{}the structure of {} depends on the value of {}, so there is no program until a run gives it", prefix_,
         needs->node, fmt::join(needs->inputs, ", "));
  }
  return std::get<ir::Graph>(imported);
}

std::vector<ir::Graph> LoadedSource::special_cases(const ir::Graph& general) const {
  std::vector<ir::Graph> cases;
  for (const ir::Graph& special : special_cases_) {
    LoadedSource alone = *this;
    alone.graph_ = special;
    const std::string found = signature_of(cases.emplace_back(alone.import_whole()));
    if (found != signature_of(general))
      fail("a special case has {}, and its graph has {}", found, signature_of(general));
  }
  return cases;
}

Manifest LoadedSource::manifest(const std::variant<ir::Graph, onnx::Undecided>& imported) const {
  const auto* graph = std::get_if<ir::Graph>(&imported);
  const std::string encoding = prefixing_errors(prefix_, [&] { return proto_ ? encoding_of(*proto_) : ""; });
  if (!graph) {
    const auto outputs = prefixing_errors(prefix_, [&] { return declared_outputs(*proto_); });
    return {.inputs = infos_of(inputs_), .outputs = infos_of(outputs), .encoding = encoding};
  }
  std::vector<ir::Port> outputs;
  ir::Values states;
  for (const auto& [name, value] : graph->outputs) {
    if (options_.dce() || !name.starts_with(ir::unused_prefix)) outputs.push_back({name, value->type});
  }
  for (const ir::State& state : graph->states) states.push_back(state.current);
  return {infos_of(inputs_), infos_of(outputs), infos_of(ir::ports_of(states)),
          infos_of(ir::ports_of(params_of(*graph))), encoding};
}

void LoadedSource::outlive_call() {
  ParamBindings arrays = options_.param_bindings();
  for (auto& [name, array] : arrays) array = copy_of(array);
  QuantParamBindings packed = options_.quant_param_bindings();
  for (auto& [name, blocks] : packed) blocks.data = copy_of(blocks.data);
  options_.param_bindings(arrays).quant_param_bindings(packed);

  bytes_ = proto_ ? copy_of(bytes_) : Bytes();
  if (!proto_) return;
  prefixing_errors(prefix_, [&] {
    if (!is_mlir_) proto_ = onnx::parse_model(bytes_, proto_->directory);
    copy_external_files(*proto_);
  });
}

Files LoadedSource::files() const {
  // The model takes a name that none of its data has.
  std::string name = "model";
  Files data;
  for (const auto& [location, content] : proto_.value().external_files) data.emplace_back(location, content.text());
  while (std::ranges::any_of(data, [&](const auto& file) { return file.first.starts_with(name); })) name += '_';
  return ir::joined({{name, std::string(bytes_.text())}}, data);
}

std::vector<Tensor> in_order(const Feeds& feeds, const std::vector<TensorInfo>& ports) {
  const auto listed = [&] {
    std::vector<std::string> names;
    for (const TensorInfo& port : ports) names.push_back(fmt::format("'{}'", port.name));
    return ports.empty() ? "no inputs" : fmt::to_string(fmt::join(names, ", "));
  };
  for (const auto& [name, tensor] : feeds) {
    if (std::ranges::count(ports, name, &TensorInfo::name) == 0)
      fail<InputError>("there is no input '{}'. The model takes {}", name, listed());
  }
  std::vector<Tensor> tensors;
  for (const TensorInfo& port : ports) {
    if (!feeds.contains(port.name))
      fail<InputError>("the input '{}' is missing. The model takes {}", port.name, listed());
    tensors.push_back(feeds.at(port.name));
  }
  return tensors;
}

}  // namespace ferrule::detail
