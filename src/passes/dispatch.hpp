// Whether each kind of op gets its own kernel, is decomposed into simpler ops, or cannot run.
#pragma once

#include "ferrule/report.hpp"
#include "passes/kinds.hpp"

namespace ferrule::passes {

class Dispatcher {
 public:
  /// Throws `OptionError` for a kind that does not exist, or cannot be what it is forced to be.
  explicit Dispatcher(const CompileOptions& options);

  bool keeps_native(std::string_view kind) const;
  /// Counts the ops of a graph that is not yet decomposed.
  void count(const ir::Graph& hir);
  /// `has_kernel` says whether the back end has one for these types and sizes.
  void count(std::string_view kind, const std::string& node, bool has_kernel);

  const std::vector<DispatchInfo>& summary() const { return summary_; }
  /// Throws `ModelError` that lists every missing kind.
  void refuse_missing() const;

 private:
  Dispatch wish_for(std::string_view kind) const;
  std::string status_of(std::string_view kind, bool has_kernel) const;

  CompileOptions options_;
  std::vector<DispatchInfo> summary_;
};

}  // namespace ferrule::passes
