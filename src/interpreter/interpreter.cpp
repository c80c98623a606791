#include "interpreter/interpreter.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "interpreter/algorithms.hpp"
#include "ops/primitives.hpp"

namespace ferrule::ir {
namespace {

Int count_of(std::span<const Int> sizes) { return std::reduce(sizes.begin(), sizes.end(), Int{1}, std::multiplies{}); }

/// One node's evaluation: its operands, its result, and the position that index expressions are read at.
struct Call {
  const Node& node;
  std::span<const Tensor> operands;
  const Sizes& sizes;
  Tensor result;
  Ints position;
  Ints variables;

  void set(Int offset, Number value) const { store_element(result.dtype(), result.data(), offset, value); }

  void copy(Int to, const Tensor& source, Int from) const {
    const auto size = static_cast<Int>(size_of(source.dtype()));
    std::memcpy(static_cast<char*>(result.data()) + to * size, static_cast<char*>(source.data()) + from * size, size);
  }

  Int value_of(Expr e) const {
    return sym::evaluate(e, [this](const sym::Atom& leaf) {
      if (leaf.kind == sym::Atom::Kind::symbol) return sizes.of(leaf);
      return (leaf.kind == sym::Atom::Kind::coordinate ? position : variables)[leaf.number];
    });
  }

  /// Where the `index` attribute points in the first operand.
  Int indexed_offset() const {
    const auto& index = node.get<Exprs>("index");
    Int offset = 0;
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      const Int at = value_of(index[axis]);
      ensure(at >= 0 && at < operands[0].shape()[axis], "a view reads outside its operand");
      offset = offset * operands[0].shape()[axis] + at;
    }
    return offset;
  }

  void read_variables(std::size_t first_operand, Int offset) {
    variables.clear();
    for (const Expr& bound : node.get<Exprs>("extents")) {
      const Int extent = sizes.of(bound);
      const Int at = element(operands[first_operand + variables.size()], offset).integer;
      if (at < -extent || at >= extent) {
        fail<InputError>("{}: index {} is out of range for an axis of size {}", node.source, at, extent);
      }
      variables.push_back(at < 0 ? at + extent : at);
    }
  }

  template <class Visit>
  void for_each_position(Visit visit) {
    const Ints shape = sizes.of(node.get<Exprs>("shape"));
    position.assign(shape.size(), 0);
    for (Int offset = 0, count = count_of(shape); offset < count; ++offset) {
      visit(offset);
      for (std::size_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) position[axis] = 0;
    }
  }

  /// Floats accumulate in double precision.
  Number combine(Scalar op, Number a, Number b) const {
    const DType wide = is_float(node.dtype()) ? DType::f64 : node.dtype();
    return ferrule::evaluate(op, wide, wide, std::array{a, b});
  }
};

void run_index(Call& call) {
  call.for_each_position(
      [&](Int offset) { call.set(offset, {.integer = call.value_of(call.node.get<Exprs>("value").front())}); });
}

void run_map(Call& call) {
  const Scalar op = call.node.get<Scalar>("op");
  std::vector<Number> values(call.operands.size());
  for (Int i = 0, count = call.result.size(); i < count; ++i) {
    for (std::size_t k = 0; k < values.size(); ++k) values[k] = element(call.operands[k], i);
    if (op == Scalar::bitcast || op == Scalar::select) {
      call.copy(i, op == Scalar::select && values[0].integer != 0 ? call.operands[1] : call.operands.back(), i);
    } else {
      call.set(i, ferrule::evaluate(op, call.operands.back().dtype(), call.node.dtype(), values));
    }
  }
}

void run_view(Call& call) {
  const View how = view_of(&call.node);
  call.for_each_position([&](Int offset) {
    if (std::ranges::any_of(how.guards, [&](Expr guard) { return call.value_of(guard) < 0; })) {
      call.set(offset, number_of(how.fill, call.node.dtype()));
    } else {
      call.copy(offset, call.operands[0], call.indexed_offset());
    }
  });
}

void run_contiguous(Call& call) { std::memcpy(call.result.data(), call.operands[0].data(), call.result.bytes()); }

void run_concat(Call& call) {
  const Int rows = count_of(std::span(call.result.shape()).first(call.node.get<Int>("axis")));
  Int to = 0;
  for (Int row = 0; row < rows; ++row) {
    for (const Tensor& piece : call.operands) {
      const Int width = piece.size() / rows;
      for (Int i = 0; i < width; ++i) call.copy(to++, piece, row * width + i);
    }
  }
}

void run_gather(Call& call) {
  call.for_each_position([&](Int offset) {
    call.read_variables(1, offset);
    call.copy(offset, call.operands[0], call.indexed_offset());
  });
}

void run_scatter(Call& call) {
  run_contiguous(call);
  const auto* op = call.node.find<Scalar>("op");
  call.for_each_position([&](Int offset) {
    call.read_variables(2, offset);
    const Int target = call.indexed_offset();
    if (!op) return call.copy(target, call.operands[1], offset);
    call.set(target, call.combine(*op, element(call.result, target), element(call.operands[1], offset)));
  });
}

void run_reduce_or_cumulative(Call& call) {
  const Scalar op = call.node.get<Scalar>("op");
  const bool keeps_each = call.node.is(op::cumulative);
  const std::span shape = call.operands[0].shape();
  const std::size_t outer = keeps_each ? shape.size() - 1 : call.node.rank();
  const Int width = count_of(shape.subspan(outer));
  const DType held_in = is_float(call.node.dtype()) ? DType::f64 : call.node.dtype();
  for (Int row = 0, rows = count_of(shape.first(outer)); row < rows; ++row) {
    Number total = identity_of(op, call.node.dtype());
    for (Int i = row * width; i < (row + 1) * width; ++i) {
      total = evaluate(op, held_in, held_in, std::array{total, element(call.operands[0], i)});
      if (keeps_each) call.set(i, total);
    }
    if (!keeps_each) call.set(row, total);
  }
}

/// result[g, m, n] is the sum over k of lhs[g, m, k] times rhs[g, k, n], or rhs[g, n, k] if that is transposed.
void multiply(const Call& call, const Tensor& lhs, std::size_t batch_axes, bool transposed) {
  const std::span shape = call.result.shape();
  const Int rows = count_of(shape.subspan(batch_axes, shape.size() - batch_axes - 1));
  const Int columns = shape.back();
  const Int depth = count_of(std::span(lhs.shape()).subspan(shape.size() - 1));
  for (Int i = 0, count = call.result.size(); i < count; ++i) {
    const Int row = i / columns;
    const Int column = i % columns;
    const Int matrix = row / rows * depth * columns;
    Number total;
    for (Int k = 0; k < depth; ++k) {
      const Number a = element(lhs, row * depth + k);
      const Number b = element(call.operands[1], matrix + (transposed ? column * depth + k : k * columns + column));
      const Int square = k / scaled_square * ((columns + scaled_square - 1) / scaled_square) + column / scaled_square;
      total.real += a.real * b.real * (call.operands.size() > 2 ? element(call.operands[2], square).real : 1);
      total.integer = static_cast<Int>(static_cast<std::uint64_t>(a.integer) * b.integer + total.integer);
    }
    call.set(i, total);
  }
}

void run_contract(Call& call) { multiply(call, call.operands[0], call.node.get<Int>("batch_axes"), false); }

void run_scores(Call& call) { multiply(call, call.operands[0], call.node.rank() - 2, true); }

void run_attend(Call& call) {
  const Tensor& logits = call.operands[0];
  if (weighing_of(call.node) == Weighing::as_given) return multiply(call, logits, call.node.rank() - 2, false);
  const bool gives_statistics = weighing_of(call.node) == Weighing::statistics;
  const Tensor weights(DType::f64, logits.shape());
  const Int keys = logits.shape().back();
  for (Int start = 0; start < logits.size(); start += keys) {
    const std::span row = weights.values<double>().subspan(start, keys);
    for (Int key = 0; key < keys; ++key) row[key] = element(logits, start + key).real;
    const double peak = *std::ranges::max_element(row);
    const bool is_masked = std::ranges::count(row, -INFINITY) == keys;
    double total = 0;
    for (double& weight : row) total += weight = std::exp(weight - peak);
    if (gives_statistics) {
      call.set(start / keys * 2, {.real = peak});
      call.set(start / keys * 2 + 1, {.real = total});
    }
    const bool is_zeroed = zeroing_of(call.node) == Zeroing::nan
                               ? std::isnan(total)
                               : zeroing_of(call.node) == Zeroing::masked && is_masked;
    for (double& weight : row) weight = is_zeroed ? 0 : weight / total;
  }
  if (!gives_statistics) multiply(call, weights, call.node.rank() - 2, false);
}

}  // namespace

Tensor evaluate(const Node& node, std::span<const Tensor> operands, const Sizes& sizes) {
  if (node.is(op::constant)) return node.get<Tensor>("value");
  static const std::map<const Op*, void (*)(Call&)> meanings{
      {&op::index, run_index},       {&op::map, run_map},
      {&op::view, run_view},         {&op::contiguous, run_contiguous},
      {&op::concat, run_concat},     {&op::gather, run_gather},
      {&op::scatter, run_scatter},   {&op::reduce, run_reduce_or_cumulative},
      {&op::contract, run_contract}, {&op::cumulative, run_reduce_or_cumulative},
      {&op::scores, run_scores},     {&op::attend, run_attend},
  };
  if (!meanings.contains(node.op)) return evaluate_algorithm(node, operands, sizes);
  Call call{node, operands, sizes, Tensor(node.dtype(), sizes.of(node.shape()))};
  meanings.at(node.op)(call);
  return call.result;
}

}  // namespace ferrule::ir
