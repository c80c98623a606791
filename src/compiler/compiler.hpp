// Takes a graph from HIR to a plan: passes, lowering, constants and code.
#pragma once

#include <chrono>
#include <deque>

#include "compiler/constants.hpp"
#include "compiler/pipeline.hpp"
#include "ferrule/model.hpp"
#include "runtime/plan.hpp"

namespace ferrule::compiler {

/// A graph, as far as its kernels and buffers.
struct Lowering {
  ir::Graph mir;
  lir::Lowered lir;
};

/// Each object serves one call of `compile` or `analyze`.
class Compiler {
 public:
  /// Throws `OptionError` for options that cannot be honoured.
  explicit Compiler(const CompileOptions& options);

  /// For the first of the targets. Its constants are on the host.
  runtime::Plan compile(const ir::Graph& graph, std::span<const ir::Graph> special_cases = {},
                        const Progress& progress = {});
  /// Stops short of constants and code. Missing ops and missed fusions are reported, and not refused.
  const Lowering& analyze(const ir::Graph& graph);
  /// For the levels below HIR.
  std::string inspect(const ir::Graph& graph, Level level);
  /// Just these passes, in this order.
  ir::Graph run_passes(const ir::Graph& graph, const Names& names);

  codegen::Backend& backend() const { return *backend_; }
  const Report& report() const { return report_; }

 private:
  Lowering& lower(const ir::Graph& hir, bool encodes_regions);
  lir::Lowered fuse_and_lower(const ir::Graph& mir, lir::Choices choices) const;
  void report_fusion(const ir::Graph& hir, const Lowering& lowering, lir::Choices choices);
  runtime::Case compile_case(const ir::Graph& hir, const Progress& progress, runtime::Target& target);

  /// With `verbose`, prints what was done since the last call.
  void log(std::string_view step, const std::string& result);

  const CompileOptions options_;
  Settings settings_;
  const std::unique_ptr<codegen::Backend> backend_;
  const passes::Traits traits_;
  std::vector<MissedFusion> missed_;
  const Context context_{options_, settings_, *backend_, traits_, missed_};
  Constants constants_;
  /// `constants_` remembers nodes of these by address.
  std::deque<Lowering> lowerings_;
  Report report_;
  std::chrono::steady_clock::time_point last_logged_ = std::chrono::steady_clock::now();
};

/// Adds what a program shows by itself: its steps, its kernels, and the states that it copies.
void add_to_report(Report& report, const runtime::Program& program);

}  // namespace ferrule::compiler
