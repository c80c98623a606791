#pragma once

#include "compiler/compiler.hpp"
#include "ferrule/reflection.hpp"
#include "loader/source.hpp"
#include "runtime/arena.hpp"

namespace ferrule::detail {

/// A model, lowered as far as its kernels and buffers.
struct Analysis {
  Analysis(const Source& source, const CompileOptions& options);

  LirReflection layout() const;

  compiler::Compiler compiler;
  LoadedSource loaded;
  ir::Graph hir;
  Manifest manifest;
  const compiler::Lowering& lowering;
};

/// Every symbol is 1, and so late temporaries have places too.
runtime::ArenaPlan nominal_arena(const runtime::Program& program);
/// The buffers that a launch stores to.
std::vector<int> written_by(const runtime::Launch& launch, const runtime::Program& program);

}  // namespace ferrule::detail
