// Linear models and support vector machines. As ONNX defines them, their weights and scores are f32.
#include "import/onnx/ops/families.hpp"
#include "import/onnx/ops/ml_scores.hpp"

namespace ferrule::onnx {
namespace {

Value times_transposed(Builder& b, Value x, Value weights) {
  b.unify(x->extent(1), weights->extent(1), "the input must have as many features as the weights");
  return matmul(b, x, transpose(b, weights, {1, 0}));
}

Value linear_scores(Call& call, Int count) {
  const Value x = feature_rows(call, DType::f32);
  const Value product = times_transposed(call.b, x, matrix_attribute(call, "coefficients", count));
  if (call.reals("intercepts", std::vector<double>{}).empty()) return product;
  return add(call.b, product, vector_attribute(call, "intercepts", count));
}

Item linear_regressor(Call& call) {
  return transformed(call.b, linear_scores(call, count_attribute(call, "targets", 1)), transform_of(call));
}

Item linear_classifier(Call& call) {
  Builder& b = call.b;
  call.ignore("multi_class");  // It tells how the model was trained.
  const Item labels = class_labels(call, "classlabels_ints");
  const Int classes = call.fixed(labels.value->elements());
  const Int weights = std::ssize(call.reals("coefficients"));
  const Int intercepts = std::ssize(call.reals("intercepts", std::vector<double>{}));
  const bool has_one_score =
      intercepts == 1 || (intercepts == 0 && feature_rows(call, DType::f32)->extent(1) == weights);
  if (classes == 2 && has_one_score) {
    const Value score = linear_scores(call, 1);
    return classified(call, labels, less(b, 0, score), of_both_classes(b, score, true, transform_of(call)));
  }
  const Value scores = linear_scores(call, classes);
  return classified(call, labels, arg_extremum(b, Scalar::max, scores, 1), transformed(b, scores, transform_of(call)));
}

/// [rows, vectors], from the differences themselves: expanding the square would cancel for near points.
Value squared_distances(Builder& b, Value x, Value vectors) {
  b.unify(x->extent(1), vectors->extent(1), "the points must have one number of features");
  return reduce(b, Scalar::add, square(b, sub(b, unsqueeze(b, x, 1), vectors)), {2});
}

Item distances(Call& call) {
  const Value squares = squared_distances(call.b, input_of_rank(call, 0, 2), input_of_rank(call, 1, 2));
  return call.choice("metric", {"sqeuclidean", "euclidean"}) == "euclidean" ? sqrt(call.b, squares) : squares;
}

/// The kernel of each row with each support vector.
Value kernel_matrix(Call& call, Int count) {
  Builder& b = call.b;
  const Value x = feature_rows(call, DType::f32);
  const Value vectors = matrix_attribute(call, "support_vectors", count);
  std::vector<double> parameters = call.reals("kernel_params", std::vector<double>{});
  if (parameters.empty()) parameters.resize(3);
  if (parameters.size() != 3) fail("the attribute 'kernel_params' must be gamma, coef0 and the degree");
  const auto [gamma, offset, degree] = std::tuple(parameters[0], parameters[1], parameters[2]);
  const Text kernel = call.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"});
  if (kernel == "RBF") return exp(b, mul(b, squared_distances(b, x, vectors), -gamma));
  const Value products = times_transposed(b, x, vectors);
  if (kernel == "LINEAR") return products;
  const Value shifted = add(b, mul(b, products, gamma), offset);
  return kernel == "POLY" ? map(b, Scalar::pow, {shifted, degree}) : tanh(b, shifted);
}

/// With no support vectors, the coefficients weigh the features themselves.
Value plain_scores(Call& call, Int count) {
  for (const Text unused : {"kernel_type", "kernel_params", "support_vectors"}) call.ignore(unused);
  const std::vector<double> offsets = call.reals("rho");
  if (offsets.empty()) fail("the attribute 'rho' is empty");
  const Value weights = matrix_attribute(call, "coefficients", count);
  return add(call.b, times_transposed(call.b, feature_rows(call, DType::f32), weights), offsets.front());
}

Item svm_regressor(Call& call) {
  Builder& b = call.b;
  const Int supports = call.integer("n_supports", 0);
  Value score = nullptr;
  if (supports == 0) {
    score = plain_scores(call, 1);
  } else {
    const Value kernels = kernel_matrix(call, supports);
    const Value weights = unsqueeze(b, vector_attribute(call, "coefficients", supports), 1);
    score = add(b, matmul(b, kernels, weights), vector_attribute(call, "rho", 1));
  }
  if (call.flag("one_class")) score = where(b, less(b, 0, score), scalar(b, 1, DType::f32), -1);
  return transformed(b, score, transform_of(call));
}

/// The margins of the one-against-one classifiers (0, 1), (0, 2)... A positive one speaks for the first of its classes.
Value pair_margins(Call& call, const Ints& counts) {
  Builder& b = call.b;
  const Int classes = std::ssize(counts);
  Ints starts{0};
  for (const Int count : counts) {
    if (count < 0 || count > INT32_MAX) fail("the attribute 'vectors_per_class' is {}, which is out of range", counts);
    starts.push_back(starts.back() + count);
  }
  const Int vectors = starts.back();
  const Int pairs = classes * (classes - 1) / 2;
  const Value kernels = kernel_matrix(call, vectors);
  const Value offsets = vector_attribute(call, "rho", pairs);
  const std::vector<double> coefficients = call.reals("coefficients");
  if (std::ssize(coefficients) != (classes - 1) * vectors)
    fail("the attribute 'coefficients' has {} entries, and needs {}", coefficients.size(), (classes - 1) * vectors);
  // A vector has a coefficient against each class but its own.
  const Tensor weights = zeroed_tensor(DType::f32, {vectors, pairs});
  const auto add_side = [&](Int pair, Int own, Int row) {
    for (Int v = starts[own]; v < starts[own + 1]; ++v)
      weights.values<float>()[v * pairs + pair] = static_cast<float>(coefficients[row * vectors + v]);
  };
  for (Int i = 0, pair = 0; i < classes; ++i) {
    for (Int j = i + 1; j < classes; ++j, ++pair) {
      add_side(pair, i, j - 1);
      add_side(pair, j, i);
    }
  }
  return add(b, matmul(b, kernels, constant(b, weights)), offsets);
}

/// [rows, i, j]: `first` of the pair (i, j) above the diagonal, `second` of (j, i) below it, and 0 on it.
Value against_each_class(Builder& b, Value first, Value second, Int classes) {
  Ints pairs(classes * classes);
  for (Int i = 0, pair = 0; i < classes; ++i) {
    for (Int j = i + 1; j < classes; ++j) pairs[i * classes + j] = pairs[j * classes + i] = pair++;
  }
  const Value places = constant(b, i64_tensor(pairs, {classes, classes}));
  const Value side = diagonals(b, places);
  const Value lower = where(b, less(b, side, 0), take(b, second, places, 1), 0);
  return where(b, less(b, 0, side), take(b, first, places, 1), lower);
}

/// Class probabilities from those of i against j, by the second method of Wu, Lin and Weng (2004): coordinate descent
/// on p'Qp. Each row stops where LIBSVM would, since that is early enough to show in the result.
Value coupled_probabilities(Builder& outer, Value pairwise, Int classes) {
  constexpr Int most_sweeps = 100;
  const double tolerance = 0.005 / static_cast<double>(classes);
  const Value reverse = transpose(outer, pairwise, {0, 2, 1});
  const Value q =
      where(outer, equal(outer, diagonals(outer, pairwise), 0),
            reduce(outer, Scalar::add, square(outer, reverse), {2}, true), neg(outer, mul(outer, pairwise, reverse)));
  const auto row_sums = [](Builder& b, Value x, Value y) { return reduce(b, Scalar::add, mul(b, x, y), {1}, true); };
  const auto sweep = [&](Builder& b, Value, const Values& carried) -> LoopStep {
    const Value p = carried[0];
    const Value qp = reduce(b, Scalar::add, mul(b, b.local(q), unsqueeze(b, p, 1)), {2});
    const Value error = reduce(b, Scalar::max, abs(b, sub(b, qp, row_sums(b, p, qp))), {1}, true);
    const Value is_moving = less_equal(b, tolerance, error);
    const auto descend = [&](Builder& inner, Value i, const Values& now) -> LoopStep {
      const Value q_row = pick(inner, inner.local(q), 1, i);
      const auto of_class = [&](Value x) { return unsqueeze(inner, pick(inner, x, 1, i), 1); };
      const Value step = div(inner, sub(inner, row_sums(inner, now[0], now[1]), of_class(now[1])), of_class(q_row));
      const Value moved = where(inner, equal(inner, arange(inner, classes), i), add(inner, now[0], step), now[0]);
      const Value total = add(inner, step, 1);
      return {.carried = {div(inner, moved, total), div(inner, add(inner, now[1], mul(inner, step, q_row)), total)}};
    };
    const Value next = loop(b, number(b, classes), nullptr, {p, qp}, descend).front();
    const Value moving_rows = reduce(b, Scalar::add, cast(b, is_moving, DType::i64), {0, 1});
    return {.keep_going = less(b, 0, moving_rows), .carried = {where(b, is_moving, next, p)}};
  };
  const Value uniform = full(outer, {pairwise->extent(0), classes}, 1.0 / static_cast<double>(classes), DType::f32);
  return loop(outer, number(outer, most_sweeps), nullptr, {uniform}, sweep).front();
}

Item svm_classifier(Call& call) {
  Builder& b = call.b;
  const Item labels = class_labels(call, "classlabels_ints");
  const Int classes = call.fixed(labels.value->elements());
  const Transform transform = transform_of(call);
  const Ints counts = call.integers("vectors_per_class", Ints{});
  const bool is_calibrated =
      call.reals("prob_a", std::vector<double>{}).size() + call.reals("prob_b", std::vector<double>{}).size() > 0;
  if (std::ranges::count(counts, 0) == std::ssize(counts)) {
    if (is_calibrated) fail("probabilities need support vectors");
    const Value scores = plain_scores(call, classes);
    return classified(call, labels, arg_extremum(b, Scalar::max, scores, 1), transformed(b, scores, transform));
  }
  if (std::ssize(counts) != classes || classes < 2)
    fail("it has {} labels, and support vectors for {} classes", classes, counts.size());
  const Value margins = pair_margins(call, counts);
  const Value wins = cast(b, less(b, 0, margins), DType::i32);
  const Value votes = reduce(b, Scalar::add, against_each_class(b, wins, sub(b, 1, wins), classes), {2});
  const Value winner = arg_extremum(b, Scalar::max, votes, 1);
  if (!is_calibrated) {
    return classified(
        call, labels, winner,
        classes == 2 ? of_both_classes(b, margins, false, transform) : transformed(b, margins, transform));
  }
  // Platt scaling.
  constexpr double least_probability = 1e-7;
  const Int pairs = call.fixed(margins->extent(1));
  const Value logits =
      add(b, mul(b, margins, vector_attribute(call, "prob_a", pairs)), vector_attribute(call, "prob_b", pairs));
  const Value first = clamp(b, sigmoid(b, neg(b, logits)), least_probability, 1 - least_probability);
  const Value pairwise = against_each_class(b, first, sub(b, 1, first), classes);
  return classified(call, labels, winner, transformed(b, coupled_probabilities(b, pairwise, classes), transform));
}

}  // namespace

OpRows ml_linear_ops() {
  return {
      {"ai.onnx.ml::LinearClassifier", linear_classifier},
      {"ai.onnx.ml::LinearRegressor", linear_regressor},
      {"ai.onnx.ml::SVMClassifier", svm_classifier},
      {"ai.onnx.ml::SVMRegressor", svm_regressor},
      {"com.microsoft::CDist", distances},
  };
}

}  // namespace ferrule::onnx
