#pragma once

#include <chrono>
#include <deque>

#include "compiler/constants.hpp"
#include "compiler/settings.hpp"
#include "ferrule/model.hpp"

namespace ferrule::compiler {

/// The compiled code between two host ops. Most models are just one.
struct Stretch {
  ir::Graph mir;
  lir::Lowered lowered;
};

/// Takes one graph from HIR to a plan. Each object serves one call of `compile` or `analyze`.
class Compiler {
 public:
  /// Throws `OptionError` for options that cannot be honoured.
  explicit Compiler(const CompileOptions& options);

  /// For the first of the targets. Its constants are on the host.
  runtime::Plan compile(const ir::Graph& graph, std::span<const ir::Graph> special_cases = {},
                        const Progress& progress = {});
  /// Stops short of constants and code. Missing ops and missed fusions are reported, and not refused.
  const std::deque<Stretch>& analyze(const ir::Graph& graph);
  /// For the levels below HIR. A graph with host ops prints as the stretches between them.
  std::string inspect(const ir::Graph& graph, Level level);
  /// Just these passes, in this order.
  ir::Graph run_passes(ir::Graph graph, const Names& names);

  runtime::Backend& backend() const { return *backend_; }

  const Report& report() const { return report_; }

 private:
  struct Pass {
    enum class Role : std::uint8_t { lowering, cleanup, optimization };
    std::string name;
    Role role;
    std::function<ir::Graph(const ir::Graph&)> run;
  };
  /// Those that see the whole model, and those for each stretch.
  std::vector<Pass> model_passes();
  std::vector<Pass> stretch_passes();
  /// The pass with this name, which `option` gave.
  Pass pass_named(std::string_view option, const std::string& name, const Names& presets = {});
  ir::Graph run(ir::Graph graph, const std::vector<Pass>& passes);
  bool stays_fused(const ir::Node& attend) const;
  ir::Graph fuse_attention(const ir::Graph& graph);

  /// Calls `finish` for each stretch once it is lowered.
  runtime::Sequence lower(const ir::Graph& graph, const std::function<runtime::Stretch(Stretch&)>& finish);
  Stretch& lower_stretch(const ir::Graph& hir);
  runtime::Stretch build(Stretch& stretch);

  /// With `verbose`, prints what was done since the last call.
  void log(std::string_view step, const std::string& result);

  const CompileOptions options_;
  Settings settings_;
  std::unique_ptr<runtime::Backend> backend_;
  Constants constants_;
  runtime::Plan plan_;
  passes::Traits traits_;
  /// `constants_` remembers nodes of these by address.
  std::deque<Stretch> stretches_;
  std::vector<MissedFusion> missed_;
  Progress progress_;
  Report report_;
  std::chrono::steady_clock::time_point last_logged_ = std::chrono::steady_clock::now();
};

}  // namespace ferrule::compiler
