#include "provider.hpp"

#include <algorithm>
#include <cstring>

#include "files.hpp"
#include "partition.hpp"

namespace ferrule::ort {
namespace {

/// One fused node.
struct Compiled : abi::FusedNode {
  Compiled(std::unique_ptr<Part> compiled, const OrtNode* fused) : part(std::move(compiled)) {
    // Fusing a context's node may put its operands in another order than they were saved in.
    const auto positions = [](const std::vector<TensorInfo>& ours, const Values& theirs) {
      std::vector<std::size_t> found;
      for (const TensorInfo& info : ours) {
        found.push_back(std::ranges::find(theirs, info.name, [](const auto& value) { return name_of(value); }) -
                        theirs.begin());
      }
      return found;
    };
    inputs = positions(part->manifest().inputs, inputs_of(fused));
    outputs = positions(part->manifest().outputs, outputs_of(fused));
    create_state = [](abi::FusedNode*, OrtNodeComputeContext*, void**) -> OrtStatus* { return nullptr; };
    release_state = [](abi::FusedNode*, void*) {};
    run = [](abi::FusedNode* self, void*, OrtKernelContext* context) {
      return status_of([&] { static_cast<Compiled*>(self)->compute(context); });
    };
  }

  void compute(OrtKernelContext* context) const {
    std::vector<Tensor> given;
    for (const std::size_t position : inputs) {
      if (position >= ask<std::size_t>(abi::KernelContext_GetInputCount, context))
        throw ArtifactError("an EPContext node lacks an input of its artifact");
      const auto* value = ask<const OrtValue*>(abi::KernelContext_GetInput, context, position);
      const TensorType type = type_of(value);
      given.emplace_back(shared_type(type.element).value(), type.sizes, const_cast<char*>(bytes_of(value).data()));
    }
    const std::vector<Tensor> results = part->run(given);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (outputs[i] >= ask<std::size_t>(abi::KernelContext_GetOutputCount, context)) continue;
      const auto& shape = results[i].shape();
      auto* value = ask<OrtValue*>(abi::KernelContext_GetOutput, context, outputs[i], shape.data(), shape.size());
      if (bytes_of(value).size() != results[i].bytes())
        throw ModelError("an output is not of the type that the model declares");
      if (results[i].bytes() > 0)
        std::memcpy(ask<void*>(abi::GetTensorMutableData, value), results[i].data(), results[i].bytes());
    }
  }

  const std::unique_ptr<Part> part;
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> outputs;
};

void claim_nodes(Provider& provider, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) {
  // The bodies of If and Loop are offered first. They are claimed with their node, or not at all.
  if (ask<const OrtNode*>(abi::Graph_GetParentNode, graph)) return;
  provider.graph_inputs.clear();
  for (const OrtValueInfo* input : inputs_of(graph)) provider.graph_inputs.push_back(name_of(input));
  std::vector<Nodes> groups;
  for (const OrtNode* node : nodes_of(graph)) {
    if (is_our_context(node)) groups.push_back({node});
  }
  if (groups.empty()) groups = claimed_groups(graph, provider.options);
  const abi::FusionOptions fusion{.drops_constant_initializers = true};
  for (const Nodes& group : groups) {
    check(abi::EpGraphSupportInfo_AddNodesToFuse(claims, group.data(), group.size(), &fusion));
  }
}

/// Also sets `context_node`, where the session writes an EPContext model.
std::unique_ptr<Part> part_for(const Provider& provider, const OrtGraph* graph, const OrtNode* fused,
                               OrtNode** context_node) {
  const Nodes nodes = nodes_of(graph);
  if (is_our_context(nodes.front())) {
    if (context_node) throw OptionError("an EPContext model cannot be saved again. Copy its files instead");
    return load_context(graph, nodes.front(), provider.options, provider.context);
  }
  std::string source = model_of(graph, nodes, inputs_of(fused), outputs_of(fused));
  const Model model = compile(std::as_bytes(std::span(source)), provider.options);
  if (has_checked_shapes(model.manifest(), provider.graph_inputs)) source.clear();
  if (context_node) *context_node = save_context(model, source, graph, fused, provider.options, provider.context);
  if (source.empty()) return std::make_unique<Part>(model, "", provider.options);
  // The source is as large as the weights and seldom needed, so it waits on the disk.
  const TemporaryFolder folder;
  write_file(folder.path / "source", source);
  return std::make_unique<Part>(model, folder.path / "source", provider.options);
}

}  // namespace

Provider::Provider(const OrtSessionOptions* session) {
  constexpr std::string_view prefix = "ep.ferruleexecutionprovider.";
  for (const auto& [key, value] : entries_of(session)) {
    if (key.starts_with(prefix)) options.set(key.substr(prefix.size()), value);
    if (key == "ep.context_enable") context.is_enabled = value == "1";
    if (key == "ep.context_embed_mode") context.embeds = value == "1";
    if (key == "ep.context_file_path") context.model_path = value;
  }
  if (options.donated_args() != Names{"auto"} && options.donated_args() != Names{"none"}) {
    throw OptionError("option 'donated_args' cannot name inputs here, since ONNX Runtime owns them");
  }

  name = [](const abi::Provider*) noexcept { return provider_name; };
  claim = [](abi::Provider* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return status_of([&] { claim_nodes(*static_cast<Provider*>(self), graph, claims); });
  };
  compile = [](abi::Provider* self, const OrtGraph** graphs, const OrtNode** fused_nodes, std::size_t count,
               abi::FusedNode** compiled, OrtNode** context_nodes) noexcept {
    return status_of([&, &provider = *static_cast<Provider*>(self)] {
      for (std::size_t i = 0; i < count; ++i) {
        OrtNode** context_node = provider.context.is_enabled ? &context_nodes[i] : nullptr;
        compiled[i] = new Compiled(part_for(provider, graphs[i], fused_nodes[i], context_node), fused_nodes[i]);
      }
    });
  };
  release_nodes = [](abi::Provider*, abi::FusedNode** compiled, std::size_t count) noexcept {
    for (abi::FusedNode* each : std::span(compiled, count)) delete static_cast<Compiled*>(each);
  };
}

}  // namespace ferrule::ort
