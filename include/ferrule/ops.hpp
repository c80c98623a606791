// The operations that graphs are built from. Operands broadcast as in NumPy, but types never convert by themselves.
// A negative axis counts from the end. Mistakes throw `ModelError` at once.
//
// `ops.def` lists the functions, with their parameters and meanings. Here are the types that they take and give, the
// operators, and the functions that take a body.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "ferrule/graph.hpp"
#include "ferrule/op_macros.hpp"
#include "ferrule/op_modes.hpp"

namespace ferrule {

using Axes = std::vector<std::int64_t>;

/// A value, or a number that takes the type of the value beside it.
struct Operand {
  Operand(Value value) : content(std::move(value)) {}
  Operand(double number) : content(number) {}

  std::variant<Value, double> content;
};

/// The axes to reduce: a list, or `std::nullopt` for all. Python also takes one axis.
struct AxisChoice {
  AxisChoice(std::nullopt_t) {}
  AxisChoice(Axes axes) : listed(std::move(axes)) {}
  AxisChoice(std::initializer_list<std::int64_t> axes) : listed(axes) {}

  std::optional<Axes> listed;
};

// Options. Each list is empty, or has an entry for each axis of positions.

struct ConvOptions {
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> padding;  ///< Zeros on both sides.
  std::vector<std::int64_t> dilations;
  std::int64_t groups = 1;

  FERRULE_KEYWORDS(strides, padding, dilations, groups)
};

struct ConvTransposeOptions {
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> padding;         ///< Cropped from both sides of the result.
  std::vector<std::int64_t> output_padding;  ///< Added to its end.
  std::vector<std::int64_t> dilations;
  std::int64_t groups = 1;

  FERRULE_KEYWORDS(strides, padding, output_padding, dilations, groups)
};

struct PoolOptions {
  std::vector<std::int64_t> strides;  ///< By default the kernel's own sizes.
  std::vector<std::int64_t> padding;  ///< On both sides.
  std::vector<std::int64_t> dilations;
  bool ceil_mode = false;  ///< A last window may hang over the end, if it starts before the padding there.

  FERRULE_KEYWORDS(strides, padding, dilations, ceil_mode)
};

struct AttentionOptions {
  std::optional<Value> mask;    ///< Booleans that keep keys, or floats to add. It broadcasts to the scores.
  bool causal = false;          ///< The last query sees every key, and each earlier one sees one fewer.
  std::optional<double> scale;  ///< By default 1 / sqrt(d).
  double soft_cap = 0;          ///< If positive, a score s becomes soft_cap * tanh(s / soft_cap).
  std::int64_t window = 0;      ///< If positive, attention is causal and sees this many keys, the query's own included.
  std::optional<Value> key_padding;  ///< Booleans [batch, keys] that keep keys.

  FERRULE_KEYWORDS(mask, causal, scale, soft_cap, window, key_padding)
};

// Results of two values, which are tuples in Python.

struct Chosen {
  Value values;
  Value indices;  ///< i64
};

struct LuFactors {
  Value factors;  ///< U, and below the diagonal L, whose own diagonal is 1.
  Value pivots;   ///< i64: the row that step `i` exchanged with row `i`.
};

struct Moments {
  Value mean;
  Value variance;
};

struct Peaks {
  Value bins;  ///< i64
  Value powers;
};

#define FERRULE_OP(Result, name, definition, help, ...) \
  FERRULE_API Result name(FERRULE_EACH(FERRULE_PARAMETER_WITH_DEFAULT, __VA_ARGS__));
#include "ferrule/ops.def"
#undef FERRULE_OP

FERRULE_API Value operator+(const Operand& x, const Operand& y);
FERRULE_API Value operator-(const Operand& x, const Operand& y);
FERRULE_API Value operator*(const Operand& x, const Operand& y);
/// Integers round towards zero.
FERRULE_API Value operator/(const Operand& x, const Operand& y);
FERRULE_API Value operator-(const Value& x);
// Logic on booleans, or on the bits of integers.
FERRULE_API Value operator&(const Operand& x, const Operand& y);
FERRULE_API Value operator|(const Operand& x, const Operand& y);
FERRULE_API Value operator^(const Operand& x, const Operand& y);
FERRULE_API Value operator~(const Value& x);

FERRULE_API Dim min_size(Dim a, Dim b);
FERRULE_API Dim max_size(Dim a, Dim b);

struct BatchNormWeights {
  Value gain, bias, mean, variance;
};
inline Value batch_norm(const Value& x, const BatchNormWeights& weights, double epsilon = 1e-5, double momentum = 0.1) {
  return batch_norm(x, weights.gain, weights.bias, weights.mean, weights.variance, epsilon, momentum);
}

struct ScanStep {
  std::vector<Value> carried;
  std::vector<Value> collected;
};
using ScanBody = std::function<ScanStep(const std::vector<Value>& carried, const std::vector<Value>& slices)>;
/// Walks `inputs` along their first axis. Gives the last carried values, and the collected ones stacked along a new
/// first axis. `body` is called once. It may use values from outside, and its own are not valid after it.
FERRULE_API ScanStep scan(const std::vector<Value>& initial, const std::vector<Value>& inputs, const ScanBody& body);

// As in a scan, each of these bodies is called once, and may use values from outside.
using Body = std::function<std::vector<Value>(const std::vector<Value>&)>;

/// Runs one of the two on `operands`. Where the sizes of their results differ, each run decides them.
FERRULE_API std::vector<Value> branch(const Value& condition, const Body& if_true, const Body& if_false,
                                      const std::vector<Value>& operands = {});
/// Applies `body` for as long as `condition` holds, which may be never. `condition` is called twice.
FERRULE_API std::vector<Value> while_loop(const std::function<Value(const std::vector<Value>&)>& condition,
                                          const Body& body, const std::vector<Value>& initial);
/// Reverse mode: for each of `inputs`, the sum over the results of `function` of cotangent times derivative. A caller
/// that already has those results may give them as `results`, and they are then not computed again.
FERRULE_API std::vector<Value> pull_back(const Body& function, const std::vector<Value>& inputs,
                                         const std::vector<Value>& cotangents, const std::vector<Value>& results = {});

/// The only element of an integer tensor, as a size, which the host waits for. Unless it `may_be_negative`, a negative
/// one fails the run.
FERRULE_API Dim to_size(const Value& x, bool may_be_negative = false);
/// Gives the nodes that are built from now on this name in reports and errors. An empty one numbers them again.
FERRULE_API void name_nodes(const Graph& graph, const std::string& name);

}  // namespace ferrule
