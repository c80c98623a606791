#include "runtime/host_functions.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/check.hpp"
#include "base/number.hpp"

namespace ferrule::runtime {
namespace {

using Operands = std::span<const Tensor>;

Tensor read_sizes(Operands operands) {
  Ints shape{0};
  for (Int i = 0; i < operands[0].size(); ++i) {
    shape.push_back(element(operands[0], i).integer);
    if (shape.back() < 0 || shape.back() > Int{1} << 48) fail<InputError>("{} cannot be a size", shape.back());
  }
  return {DType::u8, shape, nullptr};
}

Tensor true_offsets(Operands operands) {
  Ints offsets;
  const std::span mask = operands[0].values<std::uint8_t>();
  for (Int i = 0; i < std::ssize(mask); ++i) {
    if (mask[i] != 0) offsets.push_back(i);
  }
  return i64_tensor(offsets, {std::ssize(offsets)});
}

/// An integer that orders as the number does.
Int sort_key(Number value, DType dtype) {
  if (dtype == DType::u64) return value.integer ^ INT64_MIN;
  if (!is_float(dtype)) return value.integer;
  if (std::isnan(value.real)) return INT64_MAX;
  const auto magnitude = std::bit_cast<Int>(std::abs(value.real));
  return value.real < 0 ? -magnitude : magnitude;
}

Int sort_key(float value) {
  const Int magnitude = std::bit_cast<std::int32_t>(std::abs(value));
  if (std::isnan(value)) return INT64_MAX;
  return std::signbit(value) ? -magnitude : magnitude;
}

/// Fills each row of `order` with the positions of the least of `width` keys, in order. Ties go to the earlier.
void order_rows(const Tensor& order, Int width, const auto& key_at) {
  const Int count = order.shape().back();
  std::vector<std::pair<Int, Int>> kept;
  for (Int row = 0; row * count < order.size(); ++row) {
    kept.clear();
    Int i = 0;
    for (; i < count; ++i) kept.emplace_back(key_at(row * width + i), i);
    // The heap's top is the key to beat, and few do.
    if (count < width) std::ranges::make_heap(kept);
    for (Int limit = kept.front().first; i < width; ++i) {
      const Int key = key_at(row * width + i);
      if (key >= limit) continue;
      std::ranges::pop_heap(kept);
      kept.back() = {key, i};
      std::ranges::push_heap(kept);
      limit = kept.front().first;
    }
    std::ranges::sort(kept);
    std::ranges::transform(kept, order.values<Int>().begin() + row * count, &std::pair<Int, Int>::second);
  }
}

/// A second operand says how many places of each row are wanted.
template <bool descending>
Tensor argsort(Operands operands) {
  const Tensor& x = operands[0];
  Ints shape = x.shape();
  const Int width = shape.back();
  if (operands.size() > 1) shape.back() = element(operands[1], 0).integer;
  if (shape.back() < 0 || shape.back() > width)
    fail<InputError>("{} of {} elements cannot be chosen", shape.back(), width);
  Tensor order(DType::i64, shape);
  constexpr Int flip = descending ? -1 : 0;
  if (x.dtype() == DType::f32) {
    order_rows(order, width, [values = x.values<float>()](Int i) { return sort_key(values[i]) ^ flip; });
  } else {
    order_rows(order, width, [&](Int i) { return sort_key(element(x, i), x.dtype()) ^ flip; });
  }
  return order;
}

Tensor suppress_boxes(Operands operands) {
  const Ints& shape = operands[1].shape();
  const Int count = shape[2];
  const Int limit = element(operands[2], 0).integer;
  const double most_overlap = element(operands[3], 0).real;
  const double least_score = element(operands[4], 0).real;
  Ints selected;
  for (Int row = 0; row < shape[0] * shape[1]; ++row) {
    const float* boxes = operands[0].values<float>().data() + row / shape[1] * count * 4;
    const float* scores = operands[1].values<float>().data() + row * count;
    Ints candidates;
    for (Int box = 0; box < count; ++box) {
      if (scores[box] > least_score) candidates.push_back(box);
    }
    std::ranges::stable_sort(candidates, [&](Int a, Int b) { return scores[a] > scores[b]; });
    Ints kept;
    for (const Int box : candidates) {
      if (std::ssize(kept) >= limit) break;
      const auto covers = [&](Int other) { return box_overlap(boxes + box * 4, boxes + other * 4) > most_overlap; };
      if (std::ranges::any_of(kept, covers)) continue;
      kept.push_back(box);
      selected.insert(selected.end(), {row / shape[1], row % shape[1], box});
    }
  }
  return i64_tensor(selected, {std::ssize(selected) / 3, 3});
}

using HostFunction = Tensor (*)(Operands);

HostFunction host_function(const std::string& name, std::size_t operands) {
  static const std::map<std::pair<std::string, std::size_t>, HostFunction> functions{
      {{"read_sizes", 1}, read_sizes},
      {{"true_offsets", 1}, true_offsets},
      {{"argsort", 1}, argsort<false>},
      {{"argsort", 2}, argsort<false>},
      {{"argsort_descending", 1}, argsort<true>},
      {{"argsort_descending", 2}, argsort<true>},
      {{"fourier", 1}, [](Operands x) { return fourier_transform(x[0], false); }},
      {{"inverse_fourier", 1}, [](Operands x) { return fourier_transform(x[0], true); }},
      {{"fourier_power", 1}, [](Operands x) { return fourier_power(x[0]); }},
      {{"ort_uniform", 4}, [](Operands x) { return ort_draws(x, false); }},
      {{"ort_normal", 4}, [](Operands x) { return ort_draws(x, true); }},
      {{"suppress_boxes", 5}, suppress_boxes},
  };
  const auto found = functions.find({name, operands});
  if (found == functions.end()) fail("no host function '{}' takes {} operands", name, operands);
  return found->second;
}

}  // namespace

float box_overlap(const float* a, const float* b) {
  float shared = 1;
  for (const int axis : {0, 1}) {
    const auto [a_low, a_high] = std::minmax(a[axis], a[axis + 2]);
    const auto [b_low, b_high] = std::minmax(b[axis], b[axis + 2]);
    shared *= std::max(std::min(a_high, b_high) - std::max(a_low, b_low), 0.0F);
  }
  const auto area = [](const float* box) { return std::abs((box[2] - box[0]) * (box[3] - box[1])); };
  return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

void check_host_function(const std::string& name, std::size_t operands) { host_function(name, operands); }

Tensor call_host_function(const std::string& name, std::span<const Tensor> operands, const std::string& source) {
  try {
    return host_function(name, operands.size())(operands);
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", source, error.what());
  }
}

}  // namespace ferrule::runtime
