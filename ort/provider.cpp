#include "provider.hpp"

#include <algorithm>
#include <cstring>

#include "files.hpp"
#include "partition.hpp"

namespace ferrule::ort {
namespace {

/// One fused node.
struct Compiled : OrtNodeComputeInfo {
  Compiled(std::unique_ptr<Part> compiled, const Ort::ConstNode& fused)
      : OrtNodeComputeInfo{ORT_API_VERSION}, part(std::move(compiled)) {
    // Fusing a context's node may put its operands in another order than they were saved in.
    const auto positions = [](const std::vector<TensorInfo>& ours, const Values& theirs) {
      std::vector<std::size_t> found;
      for (const TensorInfo& info : ours) {
        found.push_back(std::ranges::find(theirs, info.name, [](const auto& value) { return value.GetName(); }) -
                        theirs.begin());
      }
      return found;
    };
    inputs = positions(part->manifest().inputs, fused.GetInputs());
    outputs = positions(part->manifest().outputs, fused.GetOutputs());
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void**) -> OrtStatus* { return nullptr; };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return status_of([&] { static_cast<Compiled*>(self)->run(Ort::KernelContext(context)); });
    };
  }

  void run(const Ort::KernelContext& context) const {
    std::vector<Tensor> given;
    for (const std::size_t position : inputs) {
      if (position >= context.GetInputCount()) throw ArtifactError("an EPContext node lacks an input of its artifact");
      const Ort::ConstValue value = context.GetInput(position);
      const auto type = value.GetTensorTypeAndShapeInfo();
      given.emplace_back(shared_type(type.GetElementType()).value(), type.GetShape(),
                         const_cast<void*>(value.GetTensorRawData()));
    }
    const std::vector<Tensor> results = part->run(given);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (outputs[i] >= context.GetOutputCount()) continue;
      Ort::UnownedValue value = context.GetOutput(outputs[i], results[i].shape());
      if (value.GetTensorSizeInBytes() != results[i].bytes())
        throw ModelError("an output is not of the type that the model declares");
      if (results[i].bytes() > 0) std::memcpy(value.GetTensorMutableRawData(), results[i].data(), results[i].bytes());
    }
  }

  const std::unique_ptr<Part> part;
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> outputs;
};

void claim(Provider& provider, const Ort::ConstGraph& graph, OrtEpGraphSupportInfo* claims) {
  // The bodies of If and Loop are offered first. They are claimed with their node, or not at all.
  if (graph.GetParentNode()) return;
  provider.graph_inputs.clear();
  for (const Ort::ConstValueInfo& input : graph.GetInputs()) provider.graph_inputs.push_back(input.GetName());
  std::vector<Nodes> groups;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (is_our_context(node)) groups.push_back({node});
  }
  if (groups.empty()) groups = claimed_groups(graph, provider.options);
  const OrtNodeFusionOptions fusion{ORT_API_VERSION, /*drop_constant_initializers=*/true};
  for (const Nodes& group : groups) {
    const std::vector<const OrtNode*> nodes(group.begin(), group.end());
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(), nodes.size(), &fusion));
  }
}

/// Also sets `context_node`, where the session writes an EPContext model.
std::unique_ptr<Part> part_for(const Provider& provider, const Ort::ConstGraph& graph, const Ort::ConstNode& fused,
                               OrtNode** context_node) {
  const Nodes nodes = graph.GetNodes();
  if (is_our_context(nodes.front())) {
    if (context_node) throw OptionError("an EPContext model cannot be saved again. Copy its files instead");
    return load_context(graph, nodes.front(), provider.options, provider.context);
  }
  std::string source = model_of(graph, nodes, fused.GetInputs(), fused.GetOutputs());
  const Model model = compile(std::as_bytes(std::span(source)), provider.options);
  if (has_checked_shapes(model.manifest(), provider.graph_inputs)) source.clear();
  if (context_node)
    *context_node = save_context(model, source, graph, fused, provider.options, provider.context).release();
  if (source.empty()) return std::make_unique<Part>(model, "", provider.options);
  // The source is as large as the weights and seldom needed, so it waits on the disk.
  const TemporaryFolder folder;
  write_file(folder.path / "source", source);
  return std::make_unique<Part>(model, folder.path / "source", provider.options);
}

}  // namespace

Provider::Provider(const OrtSessionOptions& session) : OrtEp{ORT_API_VERSION} {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(&session, &entries));
  constexpr std::string_view prefix = "ep.ferruleexecutionprovider.";
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(prefix)) options.set(key.substr(prefix.size()), value);
    if (key == "ep.context_enable") context.is_enabled = value == "1";
    if (key == "ep.context_embed_mode") context.embeds = value == "1";
    if (key == "ep.context_file_path") context.model_path = value;
  }
  if (options.donated_args() != Names{"auto"} && options.donated_args() != Names{"none"}) {
    throw OptionError("option 'donated_args' cannot name inputs here, since ONNX Runtime owns them");
  }

  GetName = [](const OrtEp*) noexcept { return provider_name; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return status_of([&] { claim(*static_cast<Provider*>(self), Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, std::size_t count,
               OrtNodeComputeInfo** compiled, OrtNode** context_nodes) noexcept {
    return status_of([&, &provider = *static_cast<Provider*>(self)] {
      for (std::size_t i = 0; i < count; ++i) {
        const Ort::ConstGraph graph(graphs[i]);
        const Ort::ConstNode fused(fused_nodes[i]);
        OrtNode** context_node = provider.context.is_enabled ? &context_nodes[i] : nullptr;
        compiled[i] = new Compiled(part_for(provider, graph, fused, context_node), fused);
      }
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, std::size_t count) noexcept {
    for (OrtNodeComputeInfo* each : std::span(compiled, count)) delete static_cast<Compiled*>(each);
  };
}

}  // namespace ferrule::ort
