// The operations that graphs are built from. Operands broadcast as in NumPy, but types never convert by themselves.
// A negative axis counts from the end. Mistakes throw `ModelError` at once.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "ferrule/graph.hpp"

namespace ferrule {

using Axes = std::vector<std::int64_t>;

/// A value, or a number that takes the type of the value beside it.
struct Operand {
  Operand(Value value) : content(std::move(value)) {}
  Operand(double number) : content(number) {}

  std::variant<Value, double> content;
};

FERRULE_API Dim min_size(Dim a, Dim b);
FERRULE_API Dim max_size(Dim a, Dim b);

// Arithmetic.
FERRULE_API Value operator+(const Operand& x, const Operand& y);
FERRULE_API Value operator-(const Operand& x, const Operand& y);
FERRULE_API Value operator*(const Operand& x, const Operand& y);
/// Integers round towards zero.
FERRULE_API Value operator/(const Operand& x, const Operand& y);
FERRULE_API Value operator-(const Value& x);
FERRULE_API Value pow(const Operand& x, const Operand& y);
/// The remainder has the sign of `x`.
FERRULE_API Value fmod(const Operand& x, const Operand& y);
FERRULE_API Value minimum(const Operand& x, const Operand& y);
FERRULE_API Value maximum(const Operand& x, const Operand& y);
FERRULE_API Value abs(const Value& x);
FERRULE_API Value floor(const Value& x);
FERRULE_API Value ceil(const Value& x);
/// Ties go to the even number.
FERRULE_API Value round(const Value& x);
FERRULE_API Value sqrt(const Value& x);
FERRULE_API Value exp(const Value& x);
FERRULE_API Value log(const Value& x);
FERRULE_API Value sin(const Value& x);
FERRULE_API Value cos(const Value& x);
FERRULE_API Value tan(const Value& x);
FERRULE_API Value atan(const Value& x);
FERRULE_API Value asin(const Value& x);
FERRULE_API Value acos(const Value& x);
FERRULE_API Value sinh(const Value& x);
FERRULE_API Value cosh(const Value& x);
FERRULE_API Value asinh(const Value& x);
FERRULE_API Value acosh(const Value& x);
FERRULE_API Value atanh(const Value& x);
FERRULE_API Value tanh(const Value& x);
FERRULE_API Value erf(const Value& x);
FERRULE_API Value cast(const Value& x, DType dtype);

// Comparisons, and logic on booleans or on the bits of integers.
FERRULE_API Value equal(const Operand& x, const Operand& y);
FERRULE_API Value not_equal(const Operand& x, const Operand& y);
FERRULE_API Value less(const Operand& x, const Operand& y);
FERRULE_API Value less_equal(const Operand& x, const Operand& y);
inline Value greater(const Operand& x, const Operand& y) { return less(y, x); }
inline Value greater_equal(const Operand& x, const Operand& y) { return less_equal(y, x); }
FERRULE_API Value operator&(const Operand& x, const Operand& y);
FERRULE_API Value operator|(const Operand& x, const Operand& y);
FERRULE_API Value operator^(const Operand& x, const Operand& y);
FERRULE_API Value operator~(const Value& x);
/// Where both choices are numbers, the result is f32.
FERRULE_API Value where(const Value& condition, const Operand& x, const Operand& y);

// Movement.
/// One size may be -1, which takes what is left.
FERRULE_API Value reshape(const Value& x, const std::vector<Dim>& shape);
/// Axis `i` of the result is axis `order[i]` of `x`.
FERRULE_API Value transpose(const Value& x, const Axes& order);
FERRULE_API Value broadcast_to(const Value& x, const std::vector<Dim>& shape);
FERRULE_API Value unsqueeze(const Value& x, std::int64_t axis);
FERRULE_API Value squeeze(const Value& x, std::int64_t axis);
/// As Python's `x[start:stop:step]` along one axis: negative ends count from the back, and both are clamped.
FERRULE_API Value slice(const Value& x, std::int64_t axis, std::optional<Dim> start, std::optional<Dim> stop,
                        std::int64_t step = 1);
/// `length` elements from `start` along one axis. A run fails if they do not all exist.
FERRULE_API Value narrow(const Value& x, std::int64_t axis, Dim start, Dim length);
/// Adds `before` and `after` elements of `fill` along one axis.
FERRULE_API Value pad(const Value& x, std::int64_t axis, Dim before, Dim after, double fill = 0);
/// Repeats each element along one axis, as a nearest-neighbour resize does.
FERRULE_API Value repeat(const Value& x, std::int64_t count, std::int64_t axis);
FERRULE_API Value concat(const std::vector<Value>& pieces, std::int64_t axis);
/// As `numpy.take`. An index out of range fails the run.
FERRULE_API Value gather(const Value& data, const Value& indices, std::int64_t axis = 0);
/// One element for each position, as NumPy's `x[i, j]` with arrays. An index out of range fails the run.
FERRULE_API Value element_at(const Value& x, const std::vector<Value>& position);
/// `data` after NumPy's `data[indices] = values`, for distinct indices. It is in place where `update_slice` would be.
FERRULE_API Value scatter(const Value& data, const Value& indices, const Value& values);
/// NumPy's `data[i, j]` with arrays that index the first axes. Unlike `element_at`, it is not for a kernel's body.
FERRULE_API Value gather_at(const Value& data, const std::vector<Value>& position);
enum class Combine : std::uint8_t { replace, add, multiply, minimum, maximum };
/// `data` after NumPy's `data[i, j] = values`, or after `numpy.add.at` and its like.
FERRULE_API Value scatter_at(const Value& data, const std::vector<Value>& position, const Value& values,
                             Combine combine = Combine::replace);
/// `data` with `values` written along `axis` from `position`, an integer tensor with one element. Writing past the end
/// fails the run. Where the result becomes the next value of the state `data`, it is written in place.
FERRULE_API Value update_slice(const Value& data, const Value& values, const Value& position, std::int64_t axis);

// Reductions.
FERRULE_API Value sum(const Value& x, const Axes& axes, bool keep_axes = false);
FERRULE_API Value prod(const Value& x, const Axes& axes, bool keep_axes = false);
FERRULE_API Value mean(const Value& x, const Axes& axes, bool keep_axes = false);
FERRULE_API Value min(const Value& x, const Axes& axes, bool keep_axes = false);
FERRULE_API Value max(const Value& x, const Axes& axes, bool keep_axes = false);
/// The position of the first maximum, as i64.
FERRULE_API Value argmax(const Value& x, std::int64_t axis, bool keep_axis = false);

/// The stable order, as i64. NaN counts as the largest value. It runs on the host.
FERRULE_API Value argsort(const Value& x, std::int64_t axis, bool descending = false);

/// The running sum, each element included.
FERRULE_API Value cumsum(const Value& x, std::int64_t axis);

struct ScanStep {
  std::vector<Value> carried;
  std::vector<Value> collected;
};
using ScanBody = std::function<ScanStep(const std::vector<Value>& carried, const std::vector<Value>& slices)>;
/// Walks `inputs` along their first axis. Gives the last carried values, and the collected ones stacked along a new
/// first axis. `body` is called once. It may use values from outside, and its own are not valid after it.
FERRULE_API ScanStep scan(const std::vector<Value>& initial, const std::vector<Value>& inputs, const ScanBody& body);

// Signals.
/// The Fourier transform of real rows [..., n], as [..., n, 2] with real and imaginary parts.
FERRULE_API Value fft(const Value& x);

struct Peaks {
  Value bins;  ///< i64
  Value powers;
};
/// From the transforms [..., segments, n, 2] of a signal's segments, the `count` strongest of the bins 0 to n / 2 in
/// their mean one-sided power. They come in descending order, and the lower bin wins a tie.
FERRULE_API Peaks welch_peaks(const Value& spectrum, std::int64_t count);

// Neural networks.
FERRULE_API Value relu(const Value& x);
FERRULE_API Value sigmoid(const Value& x);
FERRULE_API Value silu(const Value& x);
FERRULE_API Value gelu(const Value& x, bool tanh_approximation = false);
FERRULE_API Value softmax(const Value& x, std::int64_t axis = -1);
FERRULE_API Value log_softmax(const Value& x, std::int64_t axis = -1);
/// Both normalise over the last axis. Scale and shift the result yourself; that costs no extra kernel.
FERRULE_API Value layer_norm(const Value& x, double epsilon = 1e-5);
FERRULE_API Value rms_norm(const Value& x, double epsilon = 1e-5);
/// As `numpy.matmul`.
FERRULE_API Value matmul(const Value& x, const Value& y);

/// Each list is empty, or has an entry for each axis of positions.
struct ConvOptions {
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> padding;  ///< Zeros on both sides.
  std::vector<std::int64_t> dilations;
  std::int64_t groups = 1;
};
/// `x` is [batch, channels, positions...], and `weights` are [outputs, channels / groups, kernel...].
FERRULE_API Value conv(const Value& x, const Value& weights, const ConvOptions& options = {});

struct PoolOptions {
  std::vector<std::int64_t> strides;  ///< By default the kernel's own sizes.
  std::vector<std::int64_t> padding;  ///< On both sides. An average counts it as zeros.
};
/// `x` is [batch, channels, positions...].
FERRULE_API Value max_pool(const Value& x, const std::vector<std::int64_t>& kernel, const PoolOptions& options = {});
FERRULE_API Value average_pool(const Value& x, const std::vector<std::int64_t>& kernel,
                               const PoolOptions& options = {});

// Training.
/// In a trainer's steps, zeroes this share of the elements and scales the others up. Anywhere else it is `x`.
FERRULE_API Value dropout(const Value& x, double ratio);
struct BatchNormWeights {
  Value gain, bias, mean, variance;
};
/// Normalises axis 1 by `mean` and `variance`. Where those are params, a trainer's steps use the batch's own instead,
/// and move the params towards them by the share `momentum`.
FERRULE_API Value batch_norm(const Value& x, const BatchNormWeights& weights, double epsilon = 1e-5,
                             double momentum = 0.1);
/// The loss of each row of `logits` [..., classes]. A label out of range fails the run.
FERRULE_API Value cross_entropy(const Value& logits, const Value& labels);
/// `x`, with no gradient.
FERRULE_API Value stop_gradient(const Value& x);

struct AttentionOptions {
  std::optional<Value> mask;    ///< Booleans that keep keys, or floats to add. It broadcasts to the scores.
  bool causal = false;          ///< The last query sees every key, and each earlier one sees one fewer.
  std::optional<double> scale;  ///< By default 1 / sqrt(d).
  double soft_cap = 0;          ///< If positive, a score s becomes soft_cap * tanh(s / soft_cap).
  std::int64_t window = 0;      ///< If positive, attention is causal and sees this many keys, the query's own included.
  std::optional<Value> key_padding;  ///< Booleans [batch, keys] that keep keys.
};
/// `q` is [..., heads, queries, d]. `k` and `v` are [..., kv_heads, keys, d], where `kv_heads` divides `heads`.
FERRULE_API Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options = {});

}  // namespace ferrule
