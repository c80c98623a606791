// From primitives, with operands arranged, to one program.
#pragma once

#include "ferrule/report.hpp"
#include "kernel/task.hpp"
#include "passes/traits.hpp"

namespace ferrule::lir {

/// A value that is the same in every run, and the type to store it in.
struct Constant {
  ir::Value value;
  DType storage;
};

struct Lowered {
  /// All but its constants and its kernels' code.
  runtime::Program program;
  std::vector<Kernel> kernels;
  /// For the program's constant buffers. They point into the graph.
  std::vector<Constant> constants;
  std::vector<MissedFusion> missed;
};

/// What the options decide.
struct Choices {
  FusionRules fusion;
  /// For each node: the type to store it in, where no product demands another. Without this, it is its own.
  std::function<std::vector<DType>(const ir::Graph&)> storage_types;
  /// Runs the passes on kernels, for the graph and for each region in it.
  std::function<void(TaskList&)> run_passes;
  bool encodes_regions = false;  ///< See `region.hpp`.
  Int arena_alignment = 64;
};

Lowered lower(const ir::Graph& graph, const passes::Traits& traits, const Choices& choices);

std::string to_string(const Lowered& lowered);

}  // namespace ferrule::lir
