// Walks the ops of a module, and has each converted. Calls are inlined. An op that is refused does not end the walk, so
// that one error can list every blocker.
#pragma once

#include <set>

#include "import/stablehlo/call.hpp"

namespace ferrule::stablehlo {

/// An op inside a region or a function was refused, and is on the list.
struct AlreadyReported {};

class Importer {
 public:
  /// Refuses a module that would be too large or too deep once its calls are inlined.
  explicit Importer(const Module& module);

  Items convert_function(Builder& b, const std::string& name, const Items& arguments);
  Items convert_region(Builder& b, Frame& frame, const Region& region, const Items& arguments);
  void convert_operation(Builder& b, Frame& frame, const Operation& op, const Operation* following = nullptr);

  /// Throws `ModelError` if any op was refused.
  void report_blockers() const;

 private:
  struct Extent {
    Int operations = 0;
    int depth = 0;
  };

  Extent extent_of(const Region& region, int depth);
  /// The op's regions, and the bodies of the functions that it names.
  std::vector<const Region*> regions_under(const Operation& op) const;
  void find_unknown_ops(const Operation& op);
  void refuse(const Operation& op, std::string_view reason);

  const Module& module_;
  std::map<const Region*, Extent> extents_;
  std::set<const Region*> searched_;
  Int converted_ = 0;
  /// By line and column.
  std::map<std::pair<int, int>, std::string> blockers_;
};

}  // namespace ferrule::stablehlo
