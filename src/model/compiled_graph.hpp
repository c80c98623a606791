#pragma once

#include "ferrule/model.hpp"
#include "graph/graph.hpp"
#include "runtime/instance.hpp"

namespace ferrule::detail {

/// What a built graph, or the caller, may add.
struct Extras {
  std::vector<ir::Graph> special_cases;
  std::string notes;
  Progress progress;
};

/// A graph's plan for each of its targets, with the best one that this machine can run loaded. Most models are just
/// one.
class CompiledGraph {
 public:
  /// A target that this machine cannot run is no error until `instance` is called, since the plan can still be saved.
  CompiledGraph(const ir::Graph& graph, const CompileOptions& options, const Extras& extras = {});
  /// For the plan of an artifact.
  CompiledGraph(runtime::Plan plan, const CompileOptions& options);
  CompiledGraph(const CompiledGraph&) = delete;
  CompiledGraph& operator=(const CompiledGraph&) = delete;

  const runtime::Instance& instance() const;
  const std::vector<runtime::Plan>& plans() const { return plans_; }
  /// With their constants on the host, and the params as they are now.
  std::vector<runtime::Plan> plans_to_save() const;

  Report report;

 private:
  std::vector<runtime::Plan> plans_;
  std::optional<runtime::Instance> instance_;
  std::string obstacle_;
};

/// For each kernel, the median of a few runs. A first one is given null, and warms up.
std::vector<KernelProfile> median_profile(const std::function<void(std::vector<KernelProfile>*)>& run);

}  // namespace ferrule::detail
