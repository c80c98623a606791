// Turns compile options into the terms that passes and lowering use.
#pragma once

#include "kernel/lower.hpp"
#include "passes/dispatch.hpp"
#include "passes/precision.hpp"

namespace ferrule::compiler {

/// Each name in the option `target`.
Names targets_of(const CompileOptions& options);

class Settings {
 public:
  /// Throws `OptionError` for options that name nothing, or that contradict each other.
  explicit Settings(const CompileOptions& options);
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;

  /// Learns the model's node names and kinds, and checks the options that use them.
  void meet(const ir::Graph& hir);

  /// What the back end is built with.
  CompileOptions for_backend() const;
  /// The back end's traits, less what the options take away. They refer to this object.
  passes::Traits restricted(passes::Traits traits) const;
  /// The option that forbids the fused attention kernel, or else nothing.
  std::string_view option_against_attention() const;
  bool merges_siblings(const ir::Graph& graph) const;
  bool updates_in_place() const;
  Names donated_inputs() const;
  /// All but the passes.
  lir::Choices choices() const;

  passes::Dispatcher dispatcher;

 private:
  std::optional<lir::Boundary> keeps_apart(const ir::Node& node) const;

  const CompileOptions options_;
  const passes::StoragePolicy policy_;
  passes::Origins origins_;
};

}  // namespace ferrule::compiler
