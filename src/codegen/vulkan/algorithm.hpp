// What the schedules of `ops/algorithms.hpp` have in common: operands that the body computes, and a row-major result.
#pragma once

#include "codegen/vulkan/schedules.hpp"
#include "kernel/algorithm.hpp"

namespace ferrule::vulkan {

class AlgorithmShader : public KernelShader {
 public:
  AlgorithmShader(const lir::Kernel& kernel, const Settings& settings, Int thread_count = max_threads)
      : KernelShader(kernel, settings, thread_count),
        kernel_(kernel),
        body_(lir::vectorize(kernel, std::nullopt, 1)),
        result_type_(kernel.buffers[kernel.only_store().access.buffer]) {}

  /// An i64.
  Value size(Expr e) { return convert(Body(*this, body_).index(e), DType::i64); }
  Value row_length() { return size(lir::row_length(kernel_)); }

  /// `position` has an entry for each axis of the operands.
  Value operand(int number, const Values& position) {
    Body body = Body(*this, body_).with(kernel_.coordinate(position_axis(kernel_)), position.back());
    for (int axis = 0; axis + 1 < std::ssize(position); ++axis)
      body = body.with(kernel_.coordinate(axis), position[axis]);
    return body.value(algorithm_operands(kernel_).at(number));
  }

  void set_result(const Value& offset, const Values& elements, Sharing sharing = Sharing::none) {
    store(result_address(offset), pack(elements, result_type_), bytes_of(result_type_, std::ssize(elements)), sharing);
  }
  Value result(const Value& offset, Sharing sharing = Sharing::none) {
    return from_words(load(result_address(offset), bytes_of(result_type_), sharing), result_type_);
  }

 private:
  Value result_address(const Value& offset) {
    return buffers[kernel_.only_store().access.buffer] + convert(offset, DType::i64) * bytes_of(result_type_);
  }

  const lir::Kernel& kernel_;
  const lir::Vectorized body_;
  const DType result_type_;
};

}  // namespace ferrule::vulkan
