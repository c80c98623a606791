// Reports and reflection as JSON. The Python package and the `ferrule` program both read this.
#include "ferrule/reflection.hpp"
#include "options/given.hpp"

namespace ferrule {
namespace {

using options::Json;

Json json_of(const auto& plain) { return plain; }
Json json_of(DType dtype) { return name_of(dtype); }
Json json_of(const Dim& dim) { return dim.size() ? Json(*dim.size()) : Json(dim.text()); }
template <class T>
Json json_of(const std::vector<T>& items);
template <class T>
Json json_of(const std::optional<T>& item);

#define FIELD(name) object[#name] = json_of(record.name);
#define RECORD(Type, ...)                                         \
  Json json_of(const Type& record) {                              \
    Json object;                                                  \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(FIELD, __VA_ARGS__)) \
    return object;                                                \
  }

// clang-format off
RECORD(TensorInfo, name, dtype, shape)
RECORD(KernelInfo, kind, nodes)
RECORD(DispatchInfo, kind, status, count, first_node)
RECORD(MissedFusion, node, reason, hint)
RECORD(FusionReport, nodes_before, nodes_after, kernels_before, kernels_after, bytes_before, bytes_after, missed)
RECORD(Finding, node, kind, message)
RECORD(Report, target, kernels, distinct_kernels, weight_bytes, copied_states, compile_seconds, specialized_on,
       donated_inputs, dispatch, fusion, findings)
RECORD(BlockInfo, label, kind, node)
RECORD(HirReflection, name, node_count, fusion_policy, inputs, params, outputs, states, blocks)
RECORD(MirReflection, name, node_count, op_counts, dispatch)
RECORD(Binding, name, dtype, shape, bytes, offset, is_view)
RECORD(LaunchInfo, kernel, stored_because, region)
RECORD(LirReflection, assumed_sizes, arena_bytes, arena_alignment, inputs, params, outputs, states, temporaries,
       params_by_block, launches, fusion)
RECORD(ManifestDifference, template_arena_bytes, specialized_arena_bytes, params_only_in_template,
       params_only_in_specialized)
RECORD(BlockChoice, node, label, choice)
RECORD(Component, name, layout, cache_key)
// clang-format on

template <class T>
Json json_of(const std::vector<T>& items) {
  Json list = Json::array();
  for (const T& item : items) list.push_back(json_of(item));
  return list;
}

template <class T>
Json json_of(const std::optional<T>& item) {
  return item ? json_of(*item) : Json();
}

}  // namespace

using options::text_of;

std::string to_json(const Report& report) { return text_of(json_of(report)); }
std::string to_json(const HirReflection& reflection) { return text_of(json_of(reflection)); }
std::string to_json(const MirReflection& reflection) { return text_of(json_of(reflection)); }
std::string to_json(const LirReflection& reflection) { return text_of(json_of(reflection)); }
std::string to_json(const ManifestDifference& difference) { return text_of(json_of(difference)); }
std::string to_json(const std::vector<BlockChoice>& choices) { return text_of(json_of(choices)); }
std::string to_json(const Component& component) { return text_of(json_of(component)); }

}  // namespace ferrule
