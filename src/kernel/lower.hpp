#pragma once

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
};

/// From primitives, with operands arranged, to kernels and buffers.
Lowered lower(const ir::Graph& graph, const passes::Traits& traits);

}  // namespace ferrule::lir
