#include "train/learner.hpp"

#include <fnmatch.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "base/spelling.hpp"
#include "compiler/pipeline.hpp"
#include "graph/text.hpp"
#include "ops/params.hpp"
#include "ops/random.hpp"
#include "ops/shorthand.hpp"
#include "ops/training.hpp"
#include "passes/precision.hpp"
#include "transforms/transforms.hpp"

namespace ferrule::train {
namespace {

using ir::Builder, ir::Node, ir::Values;

bool is_real(const Node& param) { return contains(Domain::floats, param.dtype()); }

ir::Port master_of(ir::Value param) { return {name_of(param), {ir::real_type_for(param->dtype()), param->shape()}}; }

bool has(const std::vector<ir::Port>& ports, const std::string& name) {
  return std::ranges::count(ports, name, &ir::Port::name) > 0;
}

Tensor converted(const Tensor& tensor, DType to) {
  if (tensor.dtype() == to) return tensor;
  Tensor result(to, tensor.shape());
  for (Int i = 0; i < tensor.size(); ++i)
    store_element(to, result.data(), i, convert(element(tensor, i), tensor.dtype(), to));
  return result;
}

ir::Value without_casts(ir::Value value) {
  while (is_map(value, Scalar::cast)) value = value->input(0);
  return value;
}

bool has_running_statistics(const Node& node) {
  const auto is_learnt = [&](std::size_t i) { return is_param(without_casts(node.input(i))); };
  return node.is(ir::op::batch_norm) && node.inputs.size() > 3 && is_learnt(3) && is_learnt(4);
}

void refuse_switches_within(const ir::Graph& graph, bool is_nested) {
  for (const Node& node : graph.nodes()) {
    if (is_nested && (node.is(ir::op::dropout_factors) || node.is(ir::op::batch_norm))) {
      fail(
          "{}: dropout and batch norm cannot be trained inside a branch or a loop that is not unrolled. See "
          "scan_unroll_max_length",
          node.source);
    }
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* inner = std::get_if<ir::Subgraph>(&attribute)) refuse_switches_within(**inner, true);
    }
  }
}

/// Rewrites what differs in a training step.
struct TrainingMode {
  ir::Value operator()(Builder& b, const Node& node, const Values& operands) {
    if (node.is(ir::op::dropout_factors)) return factors(b, node);
    if (!has_running_statistics(node)) return nullptr;
    const ir::Channels channels(b, operands[0]);
    const double share = node.get<double>("momentum");
    const auto follow = [&](std::size_t operand, ir::Value of_batch) {
      ir::Value& running = statistics.at(name_of(without_casts(node.input(operand))));
      const ir::Value moved = add(b, mul(b, running, 1 - share), mul(b, cast(b, of_batch, running->dtype()), share));
      // A step that fails leaves the statistics usable.
      running = where(b, is_nan(b, sub(b, moved, moved)), running, moved);
    };
    follow(3, channels.mean());
    follow(4, mul(b, channels.variance(), div(b, channels.count(), maximum(b, sub(b, channels.count(), 1), 1))));
    return b.add(ir::op::batch_norm, ir::part(operands, 0, 3), node.attributes);
  }

  ir::Value factors(Builder& b, const Node& node) {
    if (rng.backend == Rng::Backend::zero) return nullptr;
    if (rng.backend != Rng::Backend::philox)
      fail<OptionError>("{}: a trainer's dropout needs rng.backend=philox", node.source);
    const double ratio = node.get<double>("ratio");
    if (ratio == 1) return full(b, node.shape(), 0, node.dtype());
    const ir::Value word = random_bits(b, draw, node.shape(), Int{streams++} << 32 | rng.seed);
    // The backward pass reads the bytes of the mask, which is cheaper than drawing again.
    const ir::Value is_kept = contiguous(b, less_equal(b, std::floor(ratio * 0x1p32), word));
    return mul(b, cast(b, is_kept, node.dtype()), 1 / (1 - ratio));
  }

  ir::Value draw;
  Rng rng;
  std::map<std::string, ir::Value>& statistics;
  std::uint32_t streams = 0;
};

}  // namespace

bool matches_any(const Names& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [text = std::string(name)](const std::string& pattern) {
    return pattern == text || fnmatch(pattern.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
  });
}

void check_patterns(std::string_view option, const Names& patterns, const Names& names) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return matches_any({pattern}, name); })) continue;
    fail<OptionError>("{} has '{}', which matches no weight. {}", option, pattern,
                      suggestion(pattern, names, "weights"));
  }
}

Learner::Learner(const ferrule::detail::LoadedSource& source, const TrainerOptions& options, const Names& weights)
    : options_(options.compile_options), source_(source) {
  const auto learns = [&](const std::string& name) {
    return matches_any(options.trained, name) && !matches_any(options.frozen, name);
  };
  source_.keeps_gradients = source_.import_options.is_for_training = true;
  weight_names = source_.possible_weight_names();
  for (const std::string& name : weight_names) {
    const bool is_weight = std::ranges::count(weights, name) > 0 || std::ranges::count(options.trained, name) > 0;
    if (is_weight && learns(name)) source_.import_options.params.insert(name);
  }
  whole_ = source_.import_whole();
  inputs = source_.inputs();
  for (const ir::Value param : params_of(whole_)) {
    if (!initial_value(param))
      fail("the param '{}' has no first value. Declare it with one, or bind it", name_of(param));
    if (is_real(*param) && std::ranges::count(weight_names, name_of(param)) == 0)
      weight_names.push_back(name_of(param));
  }
  if (weight_names.empty()) fail("the model has no floating-point weights to train. Declare them as params");
  check_patterns("`trained`", options.trained, weight_names);
  check_patterns("`frozen`", options.frozen, weight_names);

  Names outputs;
  for (const ir::Output& output : whole_.outputs) outputs.push_back(output.name);
  const auto chosen = options.output.empty() ? outputs.begin() : std::ranges::find(outputs, options.output);
  if (chosen == outputs.end())
    fail<OptionError>("the model has no output '{}'. {}", options.output,
                      suggestion(options.output, outputs, "outputs"));
  ir::Graph graph = whole_;
  graph.outputs = {whole_.outputs[chosen - outputs.begin()]};
  if (!is_real(*graph.outputs.front().value))
    fail<OptionError>("the output '{}' is {}, which has no gradient. Choose another with `output`", *chosen,
                      to_string(graph.outputs.front().value->type));
  // As constants, frozen weights are packed once.
  graph = replace_params(without_dead_nodes(graph), [&](Builder& b, const Node& param) {
    return is_real(param) && learns(name_of(&param)) ? nullptr : constant(b, *initial_value(&param));
  });
  for_steps_ = transforms::prepared(compiler::raised_first(graph, options_), true);
  refuse_switches_within(for_steps_, false);
  find_statistics();
  find_trained();
}

void Learner::find_statistics() {
  const std::vector<Values> users = users_of(for_steps_);
  const std::function<bool(ir::Value)> is_only_statistic = [&](ir::Value value) {
    return std::ranges::all_of(users[value->id], [&](ir::Value user) {
      if (is_map(user, Scalar::cast)) return is_only_statistic(user);
      return user->is(ir::op::batch_norm) && std::ranges::count(ir::part(user->inputs, 0, 3), value) == 0;
    });
  };
  for (const Node& node : for_steps_.nodes()) {
    if (!node.is(ir::op::batch_norm)) continue;
    for (const ir::Value operand : std::span(node.inputs).subspan(3)) {
      const ir::Value param = without_casts(operand);
      if (!is_param(param) || has(statistics, name_of(param))) continue;
      if (!is_only_statistic(param)) {
        fail(
            "{}: '{}' is a running statistic and also a weight. Exporters merge equal tensors, so export after a "
            "step of training, or without their optimizations",
            node.source, name_of(param));
      }
      statistics.push_back(master_of(param));
    }
  }
}

/// As in PyTorch, a weight that no gradient reaches does not even decay.
void Learner::find_trained() {
  Builder b;
  const Values arguments = declare_arguments_of(b, for_steps_);
  const ir::Value output = inlined(b, for_steps_, arguments).front();
  Values candidates = params_of(b.graph());
  std::erase_if(candidates, [&](ir::Value param) { return has(statistics, name_of(param)); });
  const Values gradients = transforms::pull_back(b, {output}, {output}, candidates);
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (gradients[i]) trained.push_back(master_of(candidates[i]));
  }
  if (trained.empty())
    fail<OptionError>("the output '{}' depends on no weight that is trained", for_steps_.outputs.front().name);
  for_steps_ = replace_params(for_steps_, [&](Builder& inner, const Node& param) {
    const bool changes = has(trained, name_of(&param)) || has(statistics, name_of(&param));
    return changes ? nullptr : constant(inner, *initial_value(&param));
  });
}

std::vector<Tensor> Learner::add_params_to(Store& store) const {
  std::vector<Tensor> slabs;
  for (const DType dtype : {DType::f32, DType::f64}) {
    std::vector<ir::Port> ports = statistics;
    std::erase_if(ports, [&](const ir::Port& port) { return port.type.dtype != dtype; });
    if (!ports.empty()) slabs.push_back(store.add_slab("weights", ports));
  }
  for (const ir::State& state : for_steps_.states) store.add_slab("state", ir::ports_of({state.current}));
  for (const ir::Value param : params_of(for_steps_)) {
    const Tensor& master = store.at("weights", name_of(param));
    copy_elements(converted(*initial_value(param), master.dtype()), master);
  }
  return slabs;
}

Learner::Forward Learner::forward(Draft& draft, const Store& store, const Values& given, ir::Value draw) const {
  Builder& b = draft.b;
  Values arguments = given;
  std::map<std::string, ir::Value> masters;
  std::map<std::string, ir::Value> running;
  for (const ir::Value param : params_of(for_steps_)) {
    const std::string& name = name_of(param);
    const Tensor& tensor = store.at("weights", name);
    masters[name] =
        draw && has(statistics, name) ? running[name] = draft.updated(name, tensor) : draft.read(name, tensor);
    arguments.push_back(cast(b, masters[name], param->dtype()));
  }
  for (const ir::State& state : for_steps_.states) {
    const std::string& name = name_of(state.current);
    arguments.push_back(draw ? draft.updated(name, store.at("state", name))
                             : draft.read(name, store.at("state", name)));
  }
  const Values results =
      inlined(b, for_steps_, arguments, draw ? ir::Rule(TrainingMode{draw, options_.rng(), running}) : nullptr);
  for (const auto& [name, next] : running) b.set_next(masters[name], next);
  for (std::size_t i = 1; draw && i < results.size(); ++i)
    b.set_next(arguments[for_steps_.inputs.size() + i - 1], results[i]);
  Forward forward{results.front()};
  for (const ir::Port& port : trained) forward.weights.push_back(masters[port.name]);
  return forward;
}

std::map<std::string, Tensor> Learner::weights_in(const Store& store) const {
  std::map<std::string, Tensor> weights;
  for (const ir::Value param : params_of(for_steps_))
    weights[name_of(param)] = converted(on_host(store.at("weights", name_of(param))), param->dtype());
  return weights;
}

ir::Graph Learner::for_inference(const Store& store, bool keeps_params) const {
  const auto weights = weights_in(store);
  return replace_params(whole_, [&](Builder& b, const Node& old) {
    const auto found = weights.find(name_of(&old));
    const Tensor& value = found == weights.end() ? *initial_value(&old) : found->second;
    if (!keeps_params && std::ranges::count(options_.params(), name_of(&old)) == 0) return constant(b, value);
    ir::Attributes attributes = old.attributes;
    std::ranges::find(attributes, "initial", &ir::Attributes::value_type::first)->second = value;
    return b.add(ir::op::input, {}, attributes);
  });
}

bool Learner::uses_f16() const {
  return passes::StoragePolicy(options_).stores_in(DType::f16) ||
         std::ranges::any_of(for_steps_.nodes(),
                             [](const Node& node) { return node.uses_inputs && node.dtype() == DType::f16; });
}

std::string Learner::fingerprint() const {
  XXH64_hash_t hash = 0;
  const auto mix = [&](const void* data, std::size_t bytes) { hash = XXH3_64bits_withSeed(data, bytes, hash); };
  const ir::Graph unset = replace_params(for_steps_, [](Builder& b, const Node& old) {
    return b.add(ir::op::input, {}, {{"name", name_of(&old)}, {"dtype", old.dtype()}, {"shape", old.shape()}});
  });
  const std::string text = print(unset);
  mix(text.data(), text.size());
  for (const Node& node : unset.nodes()) {
    if (node.is(ir::op::constant)) mix(node.get<Tensor>("value").data(), node.get<Tensor>("value").bytes());
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace ferrule::train
