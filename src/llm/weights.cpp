#include "llm/weights.hpp"

#include <algorithm>
#include <numeric>

#include "builder/operation.hpp"
#include "llm/mixes.hpp"
#include "nn/shapes.hpp"
#include "ops/blocks.hpp"
#include "ops/primitives.hpp"

namespace ferrule::llm {
namespace {

Ints without_ones(Ints shape) {
  std::erase(shape, 1);
  return shape;
}

Value transposed(const Value& x) { return transpose(x, x.shape().size() == 2 ? Axes{1, 0} : Axes{0, 2, 1}); }

/// One matrix of a stack.
Stored part_of(const Stored& stack, Int number) {
  const Tensor& data = stack.data;
  const Int count = stack.shape.front();
  Stored part = stack;
  part.shape.erase(part.shape.begin());
  part.data = Tensor(data.dtype(), {data.size() / count},
                     static_cast<std::byte*>(data.data()) + data.bytes() / count * number, data.owner());
  return part;
}

struct Float8 {
  Value codes, scales;
};

/// Without a bound, each row has its own scale. Being floats, the codes lose nothing by a bound that is loose.
Float8 in_float8(const Value& x, const std::optional<Value>& bound = std::nullopt) {
  constexpr double largest_code = 448;
  const Value scales = maximum(bound ? *bound : max(abs(x), {-1}, true), 1e-12) * (1 / largest_code);
  return {cast(x * (1 / scales), DType::f8e4m3), scales};
}

/// Calls `product` for each run of layers of one kind, and cuts its result apart.
std::vector<Value> in_runs(const std::vector<Weights::Layer>& layers,
                           const std::function<std::string(const Weights::Layer&)>& kind_of,
                           const std::function<Value(std::span<const Weights::Layer>)>& product) {
  std::vector<Value> results;
  for (auto first = layers.begin(); first != layers.end();) {
    const std::span run(
        first, std::find_if(first, layers.end(), [&](const auto& other) { return kind_of(other) != kind_of(*first); }));
    const Value all = product(run);
    for (Int start = 0; const Weights::Layer& layer : run)
      results.push_back(narrow(all, -1, std::exchange(start, start + layer.outputs), layer.outputs));
    first += std::ssize(run);
  }
  return results;
}

}  // namespace

const Stored& Weights::entry(const std::string& name) const {
  if (!has(name)) fail("it lacks the tensor that GGUF calls '{}'", name);
  return checkpoint_.tensors.at(name);
}

Int Weights::outputs_of(const std::string& layer) const {
  const Stored& stored = entry(layer + (has(layer + ".0.weight") ? ".0.weight" : ".weight"));
  const Ints& shape = stored.shape;
  if (shape.size() < 2 || shape[shape.size() - 2] == 0)
    fail("the tensor '{}' is {}, and must be a matrix", stored.name_in_file, shape);
  return shape[shape.size() - 2];
}

const Stored& Weights::take(const std::string& name, const Ints& shape) {
  const Stored& stored = entry(name);
  if (without_ones(stored.shape) != without_ones(shape))
    fail("it is inconsistent: the tensor '{}' is {}, and its settings imply {}", stored.name_in_file, stored.shape,
         shape);
  if (!stored.format && !is_float(stored.data.dtype()) && !name.ends_with(".order"))
    fail("the tensor '{}' is {}, and must be floats", stored.name_in_file, name_of(stored.data.dtype()));
  used_.insert(name);
  return stored;
}

Value Weights::value_of(const Stored& stored, const Ints& shape) {
  const auto shaped = [](const Tensor& data, const Ints& as) {
    return Tensor(data.dtype(), as, data.data(), data.owner());
  };
  if (!stored.format) {
    if (!stored.is_transposed) return graph_.weights(shaped(stored.data, shape));
    Ints as_stored = shape;
    std::swap(as_stored.end()[-2], as_stored.end()[-1]);
    return transposed(graph_.weights(shaped(stored.data, as_stored)));
  }
  const Int depth = stored.shape.back();
  const Int rows = std::accumulate(stored.shape.begin(), stored.shape.end() - 1, Int{1}, std::multiplies());
  const auto make = [&](ir::Builder& b) {
    if (stored.data.dtype() == DType::u8)
      return ir::decode(b, stored.data, *stored.format, rows, depth, numerics_.rounds_activations);
    return ir::as_quantized(b, shaped(stored.data, {rows, depth}), *stored.format, numerics_.rounds_activations);
  };
  return reshape(detail::Operation("weights", detail::Access::state(graph_)).build(make, true),
                 {shape.begin(), shape.end()});
}

Value Weights::get(const std::string& name, const Ints& shape) { return cast(stored(name, shape), DType::f32); }

Value Weights::look_up(const std::string& layer, const Value& ids, Int width) {
  return cast(gather(stored(layer + ".weight", {outputs_of(layer), width}), ids), DType::f32);
}

std::pair<Value, Value> Weights::adapter_of(const Layer& layer, Int inputs) {
  const Int rank = entry(layer.name + ".lora_a").shape.front();
  return {get(layer.name + ".lora_b", {layer.outputs, rank}) * get(layer.name + ".lora_scale", {}),
          get(layer.name + ".lora_a", {rank, inputs})};
}

Value Weights::matrix(const std::string& layer, Int outputs, Int inputs) {
  Value weights = get(layer + ".weight", {outputs, inputs});
  if (has(layer + ".order")) weights = gather(weights, argsort(stored(layer + ".order", {inputs})), 1);
  if (has(layer + ".scale")) weights = weights * unsqueeze(scale_of({layer, outputs}), 1);
  if (!has(layer + ".lora_a")) return weights;
  const auto [up, down] = adapter_of({layer, outputs}, inputs);
  return weights + matmul(up, down);
}

std::string Weights::kind_of(const Layer& layer) const {
  const std::string& name = layer.name;
  const Stored& weights = entry(name + (has(name + ".0.weight") ? ".0.weight" : ".weight"));
  const bool stays_alone = has(name + ".order") || has(name + ".0.order") ||
                           (has(name + ".square_scales") && layer.outputs % ir::scaled_square != 0);
  if (stays_alone) return name;
  return fmt::format("{} {} {} {} {} {}", weights.format ? weights.format->name : "", name_of(weights.data.dtype()),
                     has(name + ".bias"), has(name + ".scale"), has(name + ".square_scales"),
                     numerics_.rounds_to_f8 && can_be_quantized(name + ".weight", weights));
}

Value Weights::scale_of(const Layer& layer) {
  const std::string name = layer.name + ".scale";
  return broadcast_to(get(name, {entry(name).data.size() == 1 ? 1 : layer.outputs}), {layer.outputs});
}

// The compiler finds 8-bit floats and their scales on both sides, and multiplies them as they are.
Value Weights::float8_product(const Value& x, std::span<const Layer> layers) {
  const Int inputs = nn::fixed_extent(x, -1, "the width");
  const auto squares_along = [](Int size) { return (size + ir::scaled_square - 1) / ir::scaled_square; };
  std::vector<Value> matrices;
  std::vector<Value> squares;
  for (const auto& [name, outputs] : layers) {
    matrices.push_back(stored(name + ".weight", {outputs, inputs}));
    if (has(name + ".square_scales"))
      squares.push_back(get(name + ".square_scales", {squares_along(outputs), squares_along(inputs)}));
  }
  Value weights = cast(concat(matrices, 0), DType::f32);
  if (matrices.front().dtype() != DType::f8e4m3) {
    const auto [codes, scales] = in_float8(weights);
    weights = cast(codes, DType::f32) * scales;
  } else if (!squares.empty()) {
    const Value spread = repeat(repeat(concat(squares, 0), ir::scaled_square, 0), ir::scaled_square, 1);
    weights = weights * narrow(narrow(spread, 0, 0, nn::extent(weights, 0)), 1, 0, inputs);
  }
  const bool is_bounded = bounded_ && detail::Access::node(bounded_->first) == detail::Access::node(x);
  const auto [codes, scales] = in_float8(x, is_bounded ? std::optional(bounded_->second) : std::nullopt);
  return matmul(cast(codes, DType::f32) * scales, transposed(weights));
}

Value Weights::product(const Value& x, std::span<const Layer> layers) {
  const Int inputs = nn::fixed_extent(x, -1, "the width");
  const std::string& first = layers.front().name;
  const auto joined = [&](const std::function<Value(const Layer&)>& part) {
    std::vector<Value> parts;
    std::ranges::transform(layers, std::back_inserter(parts), part);
    return concat(parts, 0);
  };
  const auto plain_product = [&] {
    const Value weights =
        joined([&](const Layer& layer) { return stored(layer.name + ".weight", {layer.outputs, inputs}); });
    const Value ordered = has(first + ".order") ? gather(x, stored(first + ".order", {inputs}), -1) : x;
    return matmul(ordered, transposed(cast(weights, DType::f32)));
  };
  const Stored& weights = entry(first + ".weight");
  const bool is_f8 = weights.data.dtype() == DType::f8e4m3 || (numerics_.rounds_to_f8 && first.starts_with("blk.") &&
                                                               can_be_quantized(first + ".weight", weights));
  Value all = is_f8 && numerics_.multiplies_f8 ? float8_product(x, layers) : plain_product();
  if (has(first + ".scale")) all = all * joined([&](const Layer& layer) { return scale_of(layer); });
  if (has(first + ".bias"))
    all = all + joined([&](const Layer& layer) { return get(layer.name + ".bias", {layer.outputs}); });
  return all;
}

std::vector<Value> Weights::project(const Value& x, const std::vector<Layer>& layers) {
  std::vector<Value> results =
      in_runs(layers, [&](const Layer& layer) { return kind_of(layer); }, [&](auto run) { return product(x, run); });
  // An adapter stays a product of its own. Merged into halves, its small changes would be rounded away.
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (!has(layers[i].name + ".lora_a")) continue;
    const auto [up, down] = adapter_of(layers[i], nn::fixed_extent(x, -1, "the width"));
    results[i] = results[i] + matmul(matmul(x, transposed(down)), transposed(up));
  }
  return results;
}

Value Weights::stack_of(std::span<const Layer> layers, Int inputs) {
  const Int experts = checkpoint_.config.experts.count;
  if (const auto& [name, outputs] = layers.front(); layers.size() == 1 && has(name + ".weight"))
    return get(name + ".weight", {experts, outputs, inputs});
  std::vector<Value> matrices;
  for (Int expert = 0; expert < experts; ++expert) {
    for (const auto& [name, outputs] : layers) {
      matrices.push_back(
          has(name + ".weight")
              ? value_of(part_of(take(name + ".weight", {experts, outputs, inputs}), expert), {outputs, inputs})
              : stored(fmt::format("{}.{}.weight", name, expert), {outputs, inputs}));
    }
  }
  return reshape(cast(concat(matrices, 0), DType::f32), {experts, -1, inputs});
}

std::optional<Value> Weights::of_each_expert(const std::string& layer, const char* leaf, Int size) {
  const Int experts = checkpoint_.config.experts.count;
  if (has(layer + leaf)) return stored(layer + leaf, {experts, size});
  if (!has(layer + ".0" + leaf)) return std::nullopt;
  std::vector<Value> each;
  for (Int expert = 0; expert < experts; ++expert)
    each.push_back(stored(fmt::format("{}.{}{}", layer, expert, leaf), {size}));
  return stack(each, 0);
}

std::vector<Value> Weights::project(const Value& x, const Value& choices, const std::vector<Layer>& layers) {
  const Int inputs = nn::fixed_extent(x, -1, "the width");
  const auto multiply = [&](std::span<const Layer> run) {
    Value ordered = x;
    if (const auto orders = of_each_expert(run.front().name, ".order", inputs)) {
      const Value chosen = gather(*orders, choices);
      ordered = gather_along(broadcast_to(x, chosen.shape()), chosen, -1);
    }
    return expert_matmul(ordered, transposed(stack_of(run, inputs)), choices);
  };
  std::vector<Value> results = in_runs(layers, [&](const Layer& layer) { return kind_of(layer); }, multiply);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto& [name, outputs] = layers[i];
    if (const auto scales = of_each_expert(name, ".scale", 1))
      results[i] = results[i] * gather(cast(*scales, DType::f32), choices);
    if (const auto biases = of_each_expert(name, ".bias", outputs))
      results[i] = results[i] + gather(cast(*biases, DType::f32), choices);
  }
  return results;
}

void Weights::skip(const std::string& prefix) {
  const StoredTensors& tensors = checkpoint_.tensors;
  for (auto next = tensors.lower_bound(prefix); next != tensors.end() && next->first.starts_with(prefix); ++next)
    used_.insert(next->first);
}

void Weights::refuse_unused() const {
  for (const auto& [name, stored] : checkpoint_.tensors) {
    // A fixed scale for the activations of an 8-bit product is no better than one for each row.
    if (used_.contains(name) || name.ends_with(".input_scale")) continue;
    const std::string other_name = name == stored.name_in_file ? "" : fmt::format(" (in GGUF's words '{}')", name);
    fail("it has the tensor '{}'{}, which is no part of a {} model with its settings", stored.name_in_file, other_name,
         checkpoint_.config.architecture);
  }
}

}  // namespace ferrule::llm
