// The product of a mixture of experts, in which each row chooses its own matrix.
#pragma once

#include "ops/ops.hpp"

namespace ferrule::ir {

namespace op {
/// (x[rows, depth], weights[experts, depth, n], choices i64[rows]): each row times the matrix that it chooses.
///
/// Two more operands may say how to meet each matrix only once: the rows in the order of their choices, and where in
/// that order the rows of each expert start, with their end last. With {matrices, columns, rounds, and those of
/// `pack`}, the weights are packed.
extern const Op expert_product;
}  // namespace op

enum ExpertOperand : std::uint8_t { choices_operand = 2, order_operand, starts_operand };

/// x[..., depth] broadcasts to the shape of `choices`, and the result is [choices..., n].
Value expert_matmul(Builder& b, Value x, Value weights, Value choices);

}  // namespace ferrule::ir
