// One walk of reverse mode, as its rules see it. A rule gets a node and its cotangent, and adds to those of its
// operands.
#pragma once

#include <map>
#include <set>

#include "ops/training.hpp"
#include "transforms/transforms.hpp"

namespace ferrule::transforms {

class Tape {
 public:
  Tape(Builder& builder, const Values& sources);

  Builder& b;

  /// Whether it depends on a source in a way that has a derivative.
  bool is_active(Value value) { return facts_of(value).is_active; }
  /// Calls `cotangent` only if `to` is active.
  void add(Value to, const std::function<Value()>& cotangent);
  void add(Value to, Value cotangent) {
    add(to, [=] { return cotangent; });
  }
  /// For a cotangent that is zero outside `piece`, which starts at `start` along `axis`.
  void add_slice(Value to, Value piece, int axis, Expr start);
  /// A forward value for a rule to use. One that is cheaper to compute again than to store comes as a copy.
  Value saved(Value value);
  /// The cotangent of each result of a branch or a loop, by position.
  const std::map<Int, Value>& results_of(Value host_op) { return results_[host_op]; }

  /// Applies the rules, and gives the cotangents of the sources.
  Values unwind();

 private:
  struct Facts {
    bool is_active = false;
    bool is_stored = false;  ///< An op that is not elementwise reads it.
  };
  struct Slice {
    Value piece;
    int axis;
    Expr start;
  };
  struct Pending {
    Value node = nullptr;
    Value whole = nullptr;
    std::vector<Slice> slices;
  };

  Facts& facts_of(Value value);
  Value total(const Pending& pending);

  Values sources_;
  std::set<Value> is_source_;
  int first_id_;
  std::vector<Facts> facts_;  ///< From `first_id_` on.
  Facts before_sources_;
  std::map<int, Pending> pending_;
  std::map<Value, std::map<Int, Value>> results_;
};

using GradientRule = void (*)(Tape&, const Node&, Value cotangent);
using GradientRules = std::vector<std::pair<const Op*, GradientRule>>;

GradientRules elementwise_rules();
GradientRules movement_rules();
GradientRules reduction_rules();
GradientRules product_rules();
GradientRules host_rules();

/// A norm's result, from its operand and two numbers for each row.
Value normalized_again(Tape& tape, const Node& norm);
/// The same value as a new node, which can be a source.
Value as_source(Builder& b, Value x);
/// The cotangent of one operand, through the node's decomposition.
Value through_decomposition(Builder& b, const Node& node, std::size_t operand, Value cotangent);

inline Value zeros_like(Builder& b, Value x) { return full(b, x->shape(), 0, x->dtype()); }
inline Value times_slope(Builder& b, Value cotangent, Value slope) {
  return b.add(op::times_slope, {cotangent, broadcast_to(b, slope, cotangent->shape())});
}

}  // namespace ferrule::transforms
