#pragma once

#include "ferrule/report.hpp"
#include "kernel/fusion.hpp"
#include "kernel/program.hpp"
#include "passes/traits.hpp"

namespace ferrule::lir {

/// A value that is the same in every run, and the type to store it in.
struct Constant {
  ir::Value value;
  DType storage;
};

struct Lowered {
  Program program;
  /// For the program's constant buffers. They point into the graph.
  std::vector<Constant> constants;
  std::vector<MissedFusion> missed;
};

/// What the options decide.
struct Choices {
  FusionRules fusion;
  /// For each node, or else empty: the type to store it in, where no product demands another.
  std::vector<DType> storage;
  bool updates_in_place = true;
  std::vector<std::string> donated_inputs;
  Int arena_alignment = 64;
};

/// From primitives, with operands arranged, to kernels and buffers.
Lowered lower(const ir::Graph& graph, const passes::Traits& traits, const Choices& choices = {});

}  // namespace ferrule::lir
