// Gated DeltaNet. Each step does:  S <- exp(g) S;  d = beta (v - S'k);  S <- S + k d';  o = S'q / sqrt(n).
//
// Within a chunk that starts from S, let G be the running sum of g, and A[t, j] = sum(k[t] k[j] exp(G[t] - G[j])) for
// j < t. The steps' d then solve (I + beta A) D = beta (V - (K exp G) S). Everything in that but S is computed for all
// chunks at once, which leaves four matrix products for each chunk of the scan.
#include <cmath>

#include "nn/shapes.hpp"

namespace ferrule::nn {
namespace {

// Longer chunks mean fewer steps, but the triangular solve grows with their cube.
constexpr int chunk_length = 32;

/// All but `state` are [batch, heads, length, width], where `beta`'s width is 1, and `decay`'s may be.
struct Operands {
  Value q, k, v, decay, beta, state;
};

Value transposed(const Value& x) {
  return x.shape().size() == 4 ? transpose(x, {0, 1, 3, 2}) : transpose(x, {0, 1, 2, 4, 3});
}

DeltaNetResult one_step(const Operands& in) {
  const Value decayed = in.state * transposed(exp(in.decay));
  const Value d = in.beta * (in.v - sum(transposed(in.k) * decayed, {2}, true));
  const Value state = decayed + transposed(in.k) * d;
  return {sum(transposed(in.q) * state, {2}, true), state};
}

/// The inverse of I + lower. The inverted blocks on the diagonal double in size, which is as stable as substitution.
Value inverse_of_unit(const Value& lower, const Value& row, const Value& column) {
  Value inverse = broadcast_to(cast(equal(row, column), lower.dtype()), lower.shape());
  for (int half = 1; half < chunk_length; half *= 2) {
    const Value joins_blocks = equal(row / (2 * half), column / (2 * half)) & greater(row / half, column / half);
    const Value corner = where(joins_blocks, lower, 0);
    inverse = inverse - (half == 1 ? corner : matmul(matmul(inverse, corner), inverse));
  }
  return inverse;
}

DeltaNetResult in_chunks(const Operands& in) {
  const Dim length = extent(in.q, 2);
  const Dim count = (length + (chunk_length - 1)) / chunk_length;
  // [chunks, batch, heads, chunk_length, width]. Zeros leave the state as it is.
  const auto chunked = [&](const Value& x) {
    const Value padded = pad(x, 2, 0, count * chunk_length - length);
    return transpose(reshape(padded, {extent(x, 0), extent(x, 1), count, chunk_length, extent(x, 3)}), {2, 0, 1, 3, 4});
  };
  const Value q = chunked(in.q);
  const Value k = chunked(in.k);
  const Value beta = chunked(in.beta);
  const Value total = cumsum(chunked(in.decay), 3);
  const Value column = in.q.graph().arange(chunk_length);
  const Value row = unsqueeze(column, 1);

  // The differences that matter are at most 0, and the others could overflow.
  const Value kept =
      exp(where(unsqueeze(less_equal(column, row), 2), unsqueeze(total, 4) - unsqueeze(total, 3), -INFINITY));
  const auto against_keys = [&](const Value& x) {
    if (extent(in.decay, 3) == 1) return matmul(x, transposed(k)) * squeeze(kept, 5);
    return sum(unsqueeze(x, 4) * unsqueeze(k, 3) * kept, {5});
  };
  const Value solver = inverse_of_unit(beta * against_keys(k), row, column);
  const Value at_end = slice(total, 3, -1, std::nullopt);
  const std::vector<Value> per_chunk{matmul(solver, beta * chunked(in.v)),
                                     matmul(solver, beta * k * exp(total)),
                                     q * exp(total),
                                     against_keys(q),
                                     transposed(exp(at_end)),
                                     transposed(k * exp(at_end - total))};

  const ScanStep result =
      scan({in.state}, per_chunk, [](const std::vector<Value>& carried, const std::vector<Value>& chunk) {
        const Value& state = carried.front();
        const auto& [values, keys, queries, scores, kept_to_end, keys_at_end] =
            std::tie(chunk[0], chunk[1], chunk[2], chunk[3], chunk[4], chunk[5]);
        const Value d = values - matmul(keys, state);
        return ScanStep{{kept_to_end * state + matmul(keys_at_end, d)}, {matmul(queries, state) + matmul(scores, d)}};
      });
  const Value outputs = reshape(transpose(result.collected.front(), {1, 2, 0, 3, 4}),
                                {extent(in.v, 0), extent(in.v, 1), count * chunk_length, extent(in.v, 3)});
  return {pad(outputs, 2, 0, length - count * chunk_length), result.carried.front()};
}

}  // namespace

DeltaNetResult gated_delta_net(const Value& q, const Value& k, const Value& v, const Value& decay, const Value& beta,
                               const std::optional<Value>& state, const std::string& label) {
  for (const Value* x : {&q, &k, &v})
    expect_axes(*x, 4, label, "each of q, k and v must be [batch, heads, length, width]");
  expect_axes(beta, 3, label, "beta must be [batch, heads, length]");
  if (decay.shape().size() != 4) expect_axes(decay, 3, label, "decay must be shaped as beta or as k");
  Graph graph = q.graph();
  std::optional<Value> next_state;
  const Value output = graph.block(label, "gated_delta_net", [&] {
    const std::int64_t width = fixed_extent(q, 3, "the key width");
    const std::vector<Dim> state_shape{extent(q, 0), extent(q, 1), width, extent(v, 3)};
    const Operands operands{q * (1 / std::sqrt(static_cast<double>(width))),
                            k,
                            v,
                            decay.shape().size() == 4 ? decay : unsqueeze(decay, 3),
                            unsqueeze(beta, 3),
                            broadcast_to(state ? *state : graph.scalar(0, q.dtype()), state_shape)};
    const DeltaNetResult result = extent(q, 2) == 1 ? one_step(operands) : in_chunks(operands);
    next_state = result.state;
    return result.output;
  });
  return {output, *next_state};
}

}  // namespace ferrule::nn
