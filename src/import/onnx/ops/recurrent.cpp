// RNN, GRU and LSTM. The inputs of all steps are projected in one product, so the loop holds only the recurrent one.
#include "import/onnx/ops/codes.hpp"
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

// A loop's steps share their kernels, and run as fast as unrolled ones.
constexpr Int max_unrolled_steps = 8;

/// One direction of a layer. Gates lie side by side on the last axis.
struct Cell {
  Expr width;
  Value recurrence;      ///< [width, gates * width]
  Value recurrent_bias;  ///< Null where it was added to the inputs instead.
  Value peepholes;
  std::vector<Activation> activations;
  std::optional<double> limit;
  bool is_variant;  ///< `linear_before_reset` or `input_forget`.
  bool is_quantized;

  /// What the weights multiply.
  Value factor(Builder& b, Value x) const { return is_quantized ? dequantized(b, quantized_to_fit(b, x)) : x; }
  Value gate(Builder& b, Value all, int first, int count = 1) const {
    return slice(b, all, -1, width * first, width * count);
  }
  Value activate(Builder& b, int which, Value x) const {
    return activations[which](b, limit ? clamp(b, x, -*limit, *limit) : x);
  }
};

Values rnn_step(Builder& b, const Cell& cell, Value x, const Values& state) {
  return {cell.activate(b, 0, add(b, x, matmul(b, state[0], cell.recurrence)))};
}

Values gru_step(Builder& b, const Cell& cell, Value x, const Values& state) {
  const Value hidden = state[0];
  const Value product = matmul(b, hidden, cell.gate(b, cell.recurrence, 0, cell.is_variant ? 3 : 2));
  const Value fed_back = plus(b, product, cell.recurrent_bias);
  const auto gate = [&](int i) { return cell.activate(b, 0, add(b, cell.gate(b, x, i), cell.gate(b, fed_back, i))); };
  const Value update = gate(0);
  const Value reset = gate(1);
  const Value recalled = cell.is_variant ? mul(b, reset, cell.gate(b, fed_back, 2))
                                         : matmul(b, mul(b, reset, hidden), cell.gate(b, cell.recurrence, 2));
  const Value candidate = cell.activate(b, 1, add(b, cell.gate(b, x, 2), recalled));
  return {add(b, mul(b, sub(b, 1, update), candidate), mul(b, update, hidden))};
}

Values lstm_step(Builder& b, const Cell& cell, Value x, const Values& state) {
  const Value gates = add(b, x, matmul(b, cell.factor(b, state[0]), cell.recurrence));
  const auto gate = [&](int i, Value memory) {
    const Value peek = cell.peepholes ? mul(b, cell.gate(b, cell.peepholes, i), memory) : nullptr;
    return cell.activate(b, 0, plus(b, cell.gate(b, gates, i), peek));
  };
  const Value admitted = gate(0, state[1]);
  const Value kept = cell.is_variant ? sub(b, 1, admitted) : gate(2, state[1]);
  const Value memory = add(b, mul(b, kept, state[1]), mul(b, admitted, cell.activate(b, 1, cell.gate(b, gates, 3))));
  return {mul(b, gate(1, memory), cell.activations[2](b, memory)), memory};
}

struct Layer {
  Int gates;
  int states;
  std::vector<Text> activations;
  Text variant_flag;
  Values (*step)(Builder&, const Cell&, Value, const Values&);
  bool is_quantized = false;
};

/// Gives the last states, then the hidden state of every step.
Values run_direction(Call& call, const Layer& layer, Value x, Int direction, bool is_reversed,
                     std::vector<Activation> activations) {
  Builder& outer = call.b;
  const auto own = [&](std::size_t i, int rank, int axis = 0) {
    return widened(outer, pick(outer, input_of_rank(call, i, rank), axis, Expr(direction)));
  };
  Cell cell{.width = input_of_rank(call, 2, 3)->extent(2),
            .recurrence = transpose(outer, own(2, 3), {1, 0}),
            .peepholes = call.has(7) ? own(7, 2) : nullptr,
            .activations = std::move(activations),
            .is_variant = !layer.variant_flag.empty() && call.flag(layer.variant_flag),
            .is_quantized = layer.is_quantized};
  if (call.has_attribute("clip")) cell.limit = call.real("clip");
  if (call.has_attribute("hidden_size"))
    outer.unify(cell.width, call.integer("hidden_size"), "hidden_size must fit the weights");
  const Expr all =
      outer.unify(cell.recurrence->extent(1), cell.width * layer.gates, "the weights must hold every gate");
  Value bias = nullptr;
  if (call.has(3)) {
    bias = slice(outer, own(3, 2), 0, 0, all);
    const Value second = slice(outer, own(3, 2), 0, all, all);
    if (layer.step == gru_step && cell.is_variant) {
      cell.recurrent_bias = second;
    } else {
      bias = add(outer, bias, second);
    }
  }
  const Value projected = plus(outer, matmul(outer, cell.factor(outer, x), transpose(outer, own(1, 3), {1, 0})), bias);
  Values initial;
  for (int i = 0; i < layer.states; ++i) {
    const Value given = call.has(5 + i) ? own(5 + i, 3, call.flag("layout") ? 1 : 0) : scalar(outer, 0, x->dtype());
    initial.push_back(broadcast_to(outer, given, {x->extent(1), cell.width}));
  }

  const Value in_order = is_reversed ? flip(outer, projected, 0) : projected;
  const auto step = [&](Builder& b, Value iteration, const Values& state) -> LoopStep {
    Values next = layer.step(b, cell, pick(b, in_order, 0, iteration), state);
    if (!call.has(4)) return {.carried = next, .collected = {next[0]}};
    // Past the end of its sequence a row keeps its state, and gives zeros.
    const Value time = is_reversed ? sub(b, number(b, x->extent(0) - 1), iteration) : iteration;
    const Value is_live = less(b, time, along(b, cast(b, call.input(4), DType::i64), 0, 2));
    const Value shown = where(b, is_live, next[0], 0);
    for (std::size_t i = 0; i < next.size(); ++i) next[i] = where(b, is_live, next[i], state[i]);
    return {.carried = next, .collected = {shown}};
  };
  // The gradient of a loop runs it twice, so training unrolls where it may.
  const bool may_unroll = call.is_for_training() || x->extent(0).range().high <= max_unrolled_steps;
  Values results = may_unroll ? repeat(call, outer, x->extent(0), initial, step)
                              : loop(outer, number(outer, x->extent(0)), nullptr, initial, step);
  if (is_reversed) results.back() = flip(outer, results.back(), 0);
  return results;
}

Item convert_layer(Call& call, const Layer& layer) {
  Builder& b = call.b;
  const bool is_batch_first = call.flag("layout");
  const Value x = widened(b, move_axis(b, input_of_rank(call, 0, 3), is_batch_first ? 1 : 0, 0));
  const Text way = call.choice("direction", {"forward", "reverse", "bidirectional"});
  const Int directions = way == "bidirectional" ? 2 : 1;
  const std::size_t each = layer.activations.size();
  const std::vector<Text> names = call.texts("activations", joined(layer.activations, layer.activations));
  if (names.size() < each * directions) fail("it needs {} activations, not {}", each * directions, names.size());
  const std::vector<double> alphas = call.reals("activation_alpha", std::vector<double>{});
  const std::vector<double> betas = call.reals("activation_beta", std::vector<double>{});
  std::span unused_alphas(alphas);
  std::span unused_betas(betas);

  std::vector<Values> results(layer.states + 1);
  for (Int direction = 0; direction < directions; ++direction) {
    std::vector<Activation> activations;
    for (std::size_t i = 0; i < each; ++i) {
      activations.push_back(activation_named(names[direction * each + i], unused_alphas, unused_betas));
    }
    const Values own = run_direction(call, layer, x, direction, direction == 1 || way == "reverse", activations);
    for (std::size_t i = 0; i < own.size(); ++i) results[i].push_back(cast(b, own[i], call.input(0)->dtype()));
  }
  for (int i = 0; i < layer.states; ++i) call.set(1 + i, stack(b, results[i], is_batch_first ? 1 : 0));
  const Value y = stack(b, results.back(), 1);
  return is_batch_first ? move_axis(b, y, 2, 0) : y;
}

Layer lstm() { return {4, 2, {"Sigmoid", "Tanh", "Tanh"}, "input_forget", lstm_step}; }

/// Its weights are transposed codes. The inputs, and each step's hidden state, are rounded to 8 bits over their range.
Item quantized_lstm(Call& call) {
  Builder& b = call.b;
  constexpr std::size_t first_scale = 8;
  for (const std::size_t i : {0, 1}) {
    const Value codes = input_of_rank(call, 1 + i, 3);
    // One for each direction, or for each of its columns.
    const auto parameter = [&](std::size_t position) {
      const Value given = call.input(position);
      return reshape(b, given, {codes->extent(0), 1, sym::floor_div(given->elements(), codes->extent(0))});
    };
    const Value weights = dequantized(b, {codes, parameter(first_scale + 2 * i), parameter(first_scale + 2 * i + 1)});
    call.replace_input(1 + i, transpose(b, weights, {0, 2, 1}));
  }
  Layer layer = lstm();
  layer.is_quantized = true;
  return convert_layer(call, layer);
}

}  // namespace

OpRows recurrent_ops() {
  return {
      {"GRU",
       [](Call& call) { return convert_layer(call, {3, 1, {"Sigmoid", "Tanh"}, "linear_before_reset", gru_step}); }},
      {"LSTM", [](Call& call) { return convert_layer(call, lstm()); }},
      {"RNN", [](Call& call) { return convert_layer(call, {1, 1, {"Tanh"}, "", rnn_step}); }},
      {"com.microsoft::DynamicQuantizeLSTM", quantized_lstm},
  };
}

}  // namespace ferrule::onnx
