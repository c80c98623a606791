// Gives each stored value of a graph a buffer, and each group a task.
#pragma once

#include "kernel/lower.hpp"

namespace ferrule::lir {

struct GraphTasks {
  TaskList list;
  std::vector<Constant> constants;  ///< For its constant buffers.
};

/// The tasks point into `fusion`, whose groups it reorders.
GraphTasks tasks_of(const ir::Graph& graph, Fusion& fusion, const passes::Traits& traits, const Choices& choices);

}  // namespace ferrule::lir
