// What both schedules of attention ask of their kernel, for one head.
#pragma once

#include "codegen/vulkan/body.hpp"
#include "kernel/masks.hpp"

namespace ferrule::vulkan {

class AttentionParts {
 public:
  using Operand = lir::Attention::Operand;

  AttentionParts(KernelShader& shader, const lir::Kernel& kernel, const Value& head);

  const lir::Attention& attention;
  /// The numbers of queries and of keys.
  Value queries;
  Value keys;

  int width_of(const Operand& operand) const;
  DType type_of(const Operand& operand) const { return kernel_.buffers[operand.access.buffer]; }
  /// Loads `count` elements of a row, for `widen`. They are zeros unless it exists, and past its width.
  Values fetch(const Operand& operand, const Value& row, const Value& column, int count, const Value& exists) const;
  Values widen(const Operand& operand, const Values& words, int count) const;

  /// Whether the masks let any of these queries see any of these keys. A plain 1 if there are none.
  Value shows_any(const Value& first_query, const Value& last_query, const Value& first_key,
                  const Value& last_key) const;
  Value logit(const Value& query, const Value& key, const Values& scores) const;
  /// Divides a sum of weighted values by the total weight, where the weighing is a softmax.
  Value normalized(const Value& sum, const Value& total) const;
  /// Runs the epilogue on consecutive results of a query, from a column that is a multiple of their number.
  void finish(const Value& query, const Value& column, const Values& results) const;

 private:
  Body at(const Value& query, const Value& key) const;

  KernelShader& shader_;
  const lir::Kernel& kernel_;
  const lir::Vectorized body_;
  const std::vector<lir::Mask> masks_;
  const Value head_;
};

/// exp(logit - peak), for an online softmax. Keys that are all masked so far weigh 0, not NaN.
Value weight_of(const Value& logit, const Value& peak);
/// A NaN is passed over here, and reaches the result through its weight.
inline Value larger_of(const Value& a, const Value& b) { return max(a, b); }

}  // namespace ferrule::vulkan
