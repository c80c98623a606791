#include <algorithm>
#include <cstring>
#include <mutex>

#include "api/params.hpp"
#include "api/source.hpp"
#include "compiler/pipeline.hpp"

namespace ferrule {
namespace detail {
namespace {

// Each holds its own copy of the weights.
constexpr std::size_t max_variants = 16;

/// A compiled graph. Most models have just one.
struct Variant {
  std::unique_ptr<runtime::Executable> executable;
  std::vector<TensorInfo> states;
};

bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data()); };
  return start(a) < start(b) + b.bytes() && start(b) < start(a) + a.bytes();
}

}  // namespace

class SessionState {
 public:
  std::mutex mutex;
  std::map<std::string, Tensor> tensors;
};

class CompiledModel {
 public:
  CompiledModel(const Source& source, const CompileOptions& options) : options_(options) {
    const auto start = std::chrono::steady_clock::now();
    compiler::Compiler compiler(options);
    transfer_ = compiler.transfer();
    LoadedSource loaded(source, options);
    const auto imported = loaded.import();
    manifest = loaded.manifest(imported);
    if (const auto* graph = std::get_if<ir::Graph>(&imported)) {
      only_ = {compiler.compile(*graph), manifest.states};
      params.emplace(*graph, options, transfer_);
      report = compiler.report();
    } else {
      if (!options.params().empty())
        fail<OptionError>("option 'params' cannot serve a model whose structure depends on its inputs");
      decided_ = std::get<onnx::Undecided>(imported);
      params.emplace(ir::Builder().graph(), options, transfer_);
      report = compiler.report();
      report.specialized_on.assign(decided_.inputs.begin(), decided_.inputs.end());
      report.specialized_on.insert(report.specialized_on.end(), decided_.symbols.begin(), decided_.symbols.end());
      loaded.outlive_call();
      source_ = std::move(loaded);
    }
    report.compile_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  std::vector<Tensor> run(std::span<const Tensor> inputs, SessionState& state, runtime::RunContext context) const {
    for (std::size_t i = 0; i < std::min(inputs.size(), manifest.inputs.size()); ++i) {
      const Device device = inputs[i].device();
      if (device.kind == Device::Kind::cpu) continue;
      if (device != options_.device()) {
        fail<InputError>("input '{}' is on cuda:{}, and the model was compiled for another device",
                         manifest.inputs[i].name, device.index);
      }
      context.outputs_on = device;
    }
    const std::shared_ptr<const Variant> specialized = source_ ? variant_for(inputs, context.stream) : nullptr;
    const Variant& variant = specialized ? *specialized : only_;
    std::vector<Tensor> extended;
    if (!manifest.params.empty() || !report.donated_inputs.empty()) inputs = extended = completed(inputs, context);
    const auto execute = [&](std::span<Tensor> states) {
      std::vector<Tensor> outputs = variant.executable->run(inputs, states, context);
      outputs.resize(manifest.outputs.size());  // Without `dce`, unused values follow them.
      return outputs;
    };
    if (variant.states.empty()) return execute({});

    const std::scoped_lock lock(state.mutex);
    std::vector<Tensor> states;
    for (const TensorInfo& info : variant.states) {
      if (!state.tensors.contains(info.name)) state.tensors[info.name] = zeros(info, context.stream);
      states.push_back(state.tensors[info.name]);
    }
    std::vector<Tensor> outputs = execute(states);
    for (std::size_t i = 0; i < states.size(); ++i) state.tensors[variant.states[i].name] = states[i];
    return outputs;
  }

  /// The inputs, with copies in place of those that a run would overwrite.
  std::vector<Tensor> spared(std::vector<Tensor> inputs) const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (std::ranges::count(options_.donated_args(), manifest.inputs[i].name) > 0)
        inputs[i] = copy_of(transfer_(inputs[i], {}, nullptr));
    }
    return inputs;
  }

  Manifest manifest;
  Report report;
  mutable std::optional<Params> params;

 private:
  /// The inputs and then the params, where the program takes those as inputs.
  std::vector<Tensor> completed(std::span<const Tensor> inputs, runtime::RunContext& context) const {
    if (inputs.size() != manifest.inputs.size())
      fail<InputError>("the model takes {} inputs, not {}", manifest.inputs.size(), inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (std::ranges::count(report.donated_inputs, manifest.inputs[i].name) == 0) continue;
      for (std::size_t other = 0; other < inputs.size(); ++other) {
        if (other == i || !overlap(inputs[i], inputs[other])) continue;
        fail<InputError>("input '{}' is donated, and shares memory with '{}'", manifest.inputs[i].name,
                         manifest.inputs[other].name);
      }
    }
    context.params = params->current();
    const std::vector<Tensor> given(inputs.begin(), inputs.end());
    return options_.cache_param_invariant() ? given : ir::joined(given, *context.params);
  }

  Tensor zeros(const TensorInfo& info, void* stream) const {
    Ints shape;
    for (const Dim& extent : info.shape) shape.push_back(*extent.size());
    const Tensor tensor(info.dtype, shape);
    std::memset(tensor.data(), 0, tensor.bytes());
    return transfer_(tensor, options_.device(), stream);
  }

  std::shared_ptr<const Variant> variant_for(std::span<const Tensor> inputs, void* stream) const {
    const ir::Sizes sizes(source_->inputs(), inputs, {});
    const std::scoped_lock lock(mutex_);
    std::vector<Tensor> readable(inputs.begin(), inputs.end());
    const auto key = [&] {
      std::string text;
      for (const std::string& symbol : decided_.symbols) text += fmt::format("{} ", sizes.of(sym::symbol(symbol)));
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (!decided_.inputs.contains(manifest.inputs[i].name)) continue;
        const Tensor values = transfer_(inputs[i], {}, stream);
        text += fmt::format("{}{}", values.shape(),
                            std::string_view(static_cast<const char*>(values.data()), values.bytes()));
      }
      return std::pair(decided_.inputs.size() + decided_.symbols.size(), text);
    };
    if (const auto found = variants_.find(key()); found != variants_.end()) return found->second;

    for (Tensor& input : readable) input = transfer_(input, {}, stream);
    const ir::Graph graph = source_->import_for(readable, decided_);
    if (variants_.size() == max_variants) variants_.erase(variants_.begin());
    auto variant = std::make_shared<Variant>(
        Variant{compiler::Compiler(options_).compile(graph), source_->manifest(graph).states});
    return variants_[key()] = std::move(variant);
  }

  const CompileOptions options_;
  runtime::Transfer transfer_;
  Variant only_;

  // For a model whose structure depends on its inputs.
  std::optional<LoadedSource> source_;
  mutable std::mutex mutex_;
  mutable onnx::Undecided decided_;
  mutable std::map<std::pair<std::size_t, std::string>, std::shared_ptr<const Variant>> variants_;
};

}  // namespace detail

Session::Session(std::shared_ptr<const detail::CompiledModel> model)
    : model_(std::move(model)), state_(std::make_shared<detail::SessionState>()) {}

std::vector<Tensor> Session::run(std::span<const Tensor> inputs, const RunOptions& options) const {
  return model_->run(inputs, *state_, {.stream = options.stream});
}

std::vector<Tensor> Session::run(const Feeds& feeds, const RunOptions& options) const {
  return run(detail::in_order(feeds, manifest().inputs), options);
}

void Session::reset() const {
  const std::scoped_lock lock(state_->mutex);
  state_->tensors.clear();
}

const Manifest& Session::manifest() const { return model_->manifest; }

const Report& Model::report() const { return model_->report; }

void Model::set_param(const std::string& name, const Tensor& value) const { model_->params->set(name, value); }

std::vector<KernelProfile> Model::profile(const Feeds& feeds) const {
  constexpr std::size_t runs = 9;
  const std::vector<Tensor> inputs = detail::in_order(feeds, manifest().inputs);
  std::vector<std::vector<KernelProfile>> profiles(runs);
  for (auto& profile : profiles) {
    detail::SessionState fresh;
    model_->run(model_->spared(inputs), fresh, {.profile = &profile});
  }
  std::vector<KernelProfile> medians = profiles.front();
  for (std::size_t kernel = 0; kernel < medians.size(); ++kernel) {
    std::vector<double> times;
    for (const auto& profile : profiles) times.push_back(profile.at(kernel).seconds);
    std::ranges::sort(times);
    medians[kernel].seconds = times[runs / 2];
  }
  return medians;
}

Model compile(const Source& source, const CompileOptions& options) {
  return Model(std::make_shared<detail::CompiledModel>(source, options));
}

}  // namespace ferrule
