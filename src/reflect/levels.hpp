#pragma once

#include "compiler/pipeline.hpp"
#include "ferrule/reflection.hpp"
#include "kernel/arena.hpp"
#include "loader/source.hpp"

namespace ferrule::detail {

/// A model, lowered as far as its kernels and buffers.
struct Analysis {
  Analysis(const Source& source, const CompileOptions& options);

  LirReflection layout() const;

  compiler::Compiler compiler;
  LoadedSource loaded;
  ir::Graph hir;
  Manifest manifest;
  const std::deque<compiler::Stretch>& stretches;
};

/// Every symbol of the program is 1.
ir::Sizes nominal_sizes(const lir::Program& program);

}  // namespace ferrule::detail
