#include "import/onnx/ops/ml_scores.hpp"

#include <numbers>

namespace ferrule::onnx {
namespace {

/// A score that is as good as zero takes no part, and stays zero.
Value softmax_of_nonzero(Builder& b, Value scores) {
  constexpr double negligible = 1e-7;
  const Value is_zero = less_equal(b, abs(b, scores), negligible);
  return where(b, is_zero, 0, softmax(b, where(b, is_zero, -infinity, scores), -1));
}

/// By Winitzki's approximation of the inverse error function, which ONNX Runtime and ONNX's reference both use.
Value probit(Builder& b, Value probability) {
  constexpr double a = 0.147;
  const Value x = sub(b, mul(b, probability, 2), 1);
  const Value logarithm = log(b, mul(b, sub(b, 1, x), add(b, 1, x)));
  const Value middle = add(b, mul(b, logarithm, 0.5), 2 / (std::numbers::pi * a));
  const Value size = sqrt(b, sub(b, sqrt(b, sub(b, square(b, middle), div(b, logarithm, a))), middle));
  return mul(b, where(b, less(b, x, 0), neg(b, size), size), std::numbers::sqrt2);
}

}  // namespace

Value feature_rows(Call& call, DType dtype) {
  const Value x = call.input(0)->rank() == 1 ? unsqueeze(call.b, call.input(0), 0) : input_of_rank(call, 0, 2);
  return cast(call.b, x, dtype);
}

Transform transform_of(Call& call) {
  const std::initializer_list<Text> names{"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
  return static_cast<Transform>(std::ranges::find(names, call.choice("post_transform", names)) - names.begin());
}

Value transformed(Builder& b, Value scores, Transform transform) {
  switch (transform) {
    case Transform::softmax: return softmax(b, scores, -1);
    case Transform::logistic: return sigmoid(b, scores);
    case Transform::softmax_zero: return softmax_of_nonzero(b, scores);
    case Transform::probit: return probit(b, scores);
    case Transform::none: break;
  }
  return scores;
}

Value of_both_classes(Builder& b, Value score, bool is_probability, Transform transform) {
  const Value other = is_probability && transform != Transform::logistic ? sub(b, 1, score) : neg(b, score);
  return transformed(b, where(b, equal(b, arange(b, 2), 0), other, score), transform);
}

Item class_labels(Call& call, Text integers) {
  const Ints numbers = call.integers(integers, Ints{});
  const bool has_strings = !call.texts("classlabels_strings", std::vector<Text>{}).empty();
  if (has_strings != numbers.empty()) fail("it needs exactly one of 'classlabels_strings' and '{}'", integers);
  return has_strings ? string_vector(call, "classlabels_strings") : integer_vector(call.b, numbers);
}

Item classified(Call& call, const Item& labels, Value winner, Value scores) {
  Builder& b = call.b;
  call.set(1, cast(b, scores, DType::f32));
  const Value place = reshape(b, cast(b, winner, DType::i64), {scores->extent(0)});
  return as_strings_if(labels.holds_strings, take(b, labels.value, place, 0));
}

Value matrix_attribute(Call& call, Text name, Int rows) {
  const Value flat = real_vector(call.b, call.reals(name));
  const Int count = call.fixed(flat->elements());
  if (rows < 1 || count == 0 || count % rows != 0)
    fail("the attribute '{}' has {} entries, which do not make {} rows", name, count, rows);
  return reshape(call.b, flat, {rows, count / rows});
}

Value vector_attribute(Call& call, Text name, Int length) {
  const std::vector<double> list = call.reals(name);
  if (std::ssize(list) != length) fail("the attribute '{}' has {} entries, and needs {}", name, list.size(), length);
  return real_vector(call.b, list);
}

}  // namespace ferrule::onnx
