// What the classifiers and regressors of `ai.onnx.ml` share: rows of features in, and scores and labels out.
#pragma once

#include "import/onnx/ops/vocabulary.hpp"

namespace ferrule::onnx {

/// Input 0 as [rows, features]. A vector is one row.
Value feature_rows(Call& call, DType dtype);

/// In the order that TreeEnsemble numbers them.
enum class Transform : std::uint8_t { none, softmax, logistic, softmax_zero, probit };
/// From the attribute `post_transform`.
Transform transform_of(Call& call);
/// Of scores [rows, classes].
Value transformed(Builder& b, Value scores, Transform transform);
/// The transformed scores of two classes, from the second one's [rows, 1]. The first's is the negative of a margin, and
/// the complement of a probability.
Value of_both_classes(Builder& b, Value score, bool is_probability, Transform transform);

/// A vector, from `classlabels_strings` or else from the attribute `integers`.
Item class_labels(Call& call, Text integers);
/// The two outputs of a classifier. `winner` is each row's place among the labels.
Item classified(Call& call, const Item& labels, Value winner, Value scores);

/// A list of floats as a matrix with this many rows.
Value matrix_attribute(Call& call, Text name, Int rows);
/// A list of floats that must have this length.
Value vector_attribute(Call& call, Text name, Int length);

}  // namespace ferrule::onnx
