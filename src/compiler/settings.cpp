#include "compiler/settings.hpp"

#include <algorithm>

#include <sstream>
#include "base/spelling.hpp"
#include "codegen/backend.hpp"
#include "kernel/region.hpp"
#include "ops/params.hpp"
#include "passes/layouts.hpp"

namespace ferrule::compiler {
namespace {

// What the driver gives its own allocations.
constexpr Int least_gpu_alignment = 256;

bool is_on_gpu(const CompileOptions& options) { return options.device().kind != Device::Kind::cpu; }
bool is_keyword(const Names& donated) { return donated == Names{"auto"} || donated == Names{"none"}; }

}  // namespace

Names targets_of(const CompileOptions& options) {
  Names names;
  std::istringstream list(options.target());
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}

Settings::Settings(const CompileOptions& options) : dispatcher(options), options_(options), policy_(options) {
  if (is_on_gpu(options) && options.fusion_target() == FusionTarget::cpu) {
    fail<OptionError>("option 'fusion_target' is cpu, and a GPU has no kernels for some of what the CPU fuses");
  }
}

void Settings::meet(const ir::Graph& hir) {
  origins_ = passes::Origins(hir);
  policy_.check_nodes(origins_);
  if (is_keyword(options_.donated_args())) return;
  Names inputs;
  for (const ir::Value input : hir.inputs) {
    if (!is_param(input)) inputs.push_back(name_of(input));
  }
  for (const std::string& name : options_.donated_args()) {
    if (std::ranges::count(inputs, name) > 0) continue;
    fail<OptionError>("option 'donated_args' names '{}', which the model lacks. {}", name,
                      suggestion(name, inputs, "inputs"));
  }
}

CompileOptions Settings::for_backend() const {
  return CompileOptions(options_).precision(policy_.shared_precision()).target(targets_of(options_).front());
}

passes::Traits Settings::restricted(passes::Traits traits) const {
  traits.type_of = [this, storage = traits.activation_storage, fuses_gradient = traits.fuses_attention_gradient](
                       const ir::Node& product, bool in_attention) {
    // Attention on halves keeps its logits in f32, but multiplies on the matrix units, as FlashAttention does.
    const std::optional<DType> half = in_attention ? origins_.half_result_of(product) : std::nullopt;
    if (half && product.dtype() == DType::f32 && storage(*half) == *half &&
        (!origins_.is_attention_gradient(product) || (fuses_gradient && fuses_gradient(*half, 1))))
      return *half;
    return policy_.type_of(product, in_attention ? "attention" : origins_.kind_of(product));
  };
  traits.is_decomposed = [this](const ir::Node& product) {
    return !dispatcher.keeps_native(origins_.kind_of(product));
  };
  if (!dispatcher.keeps_native("conv") || policy_.coarsest_precision() != policy_.shared_precision())
    traits.has_winograd = false;
  const FusionTarget rules = options_.fusion_target();
  if (rules != FusionTarget::device && rules != FusionTarget::cpu && !is_on_gpu(options_)) {
    const passes::Traits gpu = codegen::traits_of(rules);
    traits.fuses_attention = gpu.fuses_attention;
    traits.has_winograd = traits.has_winograd && gpu.has_winograd;
  }
  return traits;
}

std::string_view Settings::option_against_attention() const {
  if (options_.fusion_opts().skip_fusion) return "fusion_opts.skip_fusion";
  if (options_.block_specialization() == BlockSpecialization::unfused_primitives) return "block_specialization";
  return dispatcher.keeps_native("attention") ? "" : "kernel dispatch";
}

bool Settings::merges_siblings(const ir::Graph& graph) const {
  // A merged product has one name, and so one type.
  const auto has_own_type = [&](const ir::Node& node) { return passes::is_product(node) && policy_.names_node(node); };
  return !options_.fusion_opts().skip_fusion &&
         options_.block_specialization() != BlockSpecialization::unfused_primitives &&
         std::ranges::none_of(graph.nodes(), has_own_type);
}

std::optional<lir::Boundary> Settings::keeps_apart(const ir::Node& node) const {
  using lir::Boundary;
  if (node.is(ir::op::contiguous) || node.is(ir::op::concat) || node.is(ir::op::scatter)) return std::nullopt;
  if (options_.fusion_opts().skip_fusion) return Boundary{"fusion is off", "clear fusion_opts.skip_fusion"};
  const std::string_view kind = origins_.kind_of(node);
  if (passes::is_product(node) && kind == "conv" && options_.disable_conv_bias_act_fusion()) {
    return Boundary{"convolutions take no epilogue", "clear disable_conv_bias_act_fusion"};
  }
  if (passes::is_product(node) && !options_.library_fusion())
    return Boundary{"products take no epilogue", "set library_fusion"};
  const passes::OpClass op_class = origins_.class_of(node);
  if (op_class == passes::OpClass::elementwise && !options_.fusion_opts().elementwise_regions) {
    return Boundary{"elementwise regions are off", "set fusion_opts.elementwise_regions"};
  }
  if (op_class == passes::OpClass::reduction && node.is(ir::op::reduce) && !dispatcher.keeps_native(kind)) {
    return Boundary{"its op is dispatched as its decomposition", "see kernel_dispatch and supported_ops"};
  }
  return std::nullopt;
}

bool Settings::updates_in_place() const { return options_.donated_args() != Names{"none"}; }

Names Settings::donated_inputs() const {
  return is_keyword(options_.donated_args()) ? Names{} : options_.donated_args();
}

lir::Choices Settings::choices() const {
  lir::FusionRules fusion{.keeps_apart = [this](const ir::Node& node) { return keeps_apart(node); }};
  // A GPU does ten times as much in the microsecond that one more kernel takes.
  constexpr double cheaper_than_a_launch = 2e6;
  if (is_on_gpu(options_)) fusion.max_repeated_work = cheaper_than_a_launch;
  if (options_.fusion_opts().max_steps > 0) fusion.max_steps = options_.fusion_opts().max_steps;
  if (options_.fusion_opts().max_inputs > 0) fusion.max_inputs = options_.fusion_opts().max_inputs;
  if (options_.effort() == 0) {
    fusion.max_steps = std::min(fusion.max_steps, lir::Region::max_steps);
    fusion.max_inputs = std::min(fusion.max_inputs, lir::Region::max_inputs);
    fusion.counts_numbers = true;
  }
  return {.fusion = fusion,
          .storage_types = [this](const ir::Graph& mir) { return policy_.storage_types(mir, origins_); },
          .arena_alignment = std::max<Int>(options_.arena_alignment(), is_on_gpu(options_) ? least_gpu_alignment : 1)};
}

}  // namespace ferrule::compiler
