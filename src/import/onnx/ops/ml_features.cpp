// The ops of `ai.onnx.ml` that prepare features, and those that take or give maps.
#include <bit>
#include <cmath>

#include "import/onnx/ops/families.hpp"
#include "import/onnx/ops/ml_scores.hpp"
#include "import/onnx/strings.hpp"
#include "ops/forest.hpp"

namespace ferrule::onnx {
namespace {

/// A list with one entry, or with one for each feature.
Value per_feature(Call& call, Value list, Text name) {
  if (list->elements() == 1) return reshape(call.b, list, {});
  const Value x = call.input(0);
  call.b.unify(x->extent(checked_axis(-1, x->rank())), list->elements(),
               fmt::format("the attribute '{}' must have one entry, or one for each feature", name));
  return list;
}

Item scale(Call& call) {
  Builder& b = call.b;
  const DType dtype = real_type_for(call.input(0)->dtype());
  const auto list = [&](Text name, double otherwise) {
    return per_feature(call, real_vector(b, call.reals(name, std::vector{otherwise}), dtype), name);
  };
  return cast(b, mul(b, sub(b, cast(b, call.input(0), dtype), list("offset", 0)), list("scale", 1)), DType::f32);
}

Item normalize(Call& call) {
  Builder& b = call.b;
  const Value x = feature_rows(call, DType::f32);
  const Text norm = call.choice("norm", {"MAX", "L1", "L2"});
  Value size = nullptr;
  if (norm == "MAX") size = reduce(b, Scalar::max, x, {1}, true);
  if (norm == "L1") size = reduce(b, Scalar::add, abs(b, x), {1}, true);
  if (norm == "L2") size = sqrt(b, reduce(b, Scalar::add, square(b, x), {1}, true));
  return reshape(b, where(b, equal(b, size, 0), x, div(b, x, size)), call.input(0)->shape());
}

Item impute(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const double real = call.real("replaced_value_float", 0);
  const Int integer = call.integer("replaced_value_int64", 0);
  const bool is_real = is_float(x->dtype());
  const Text name = is_real ? "imputed_value_floats" : "imputed_value_int64s";
  const Value list = is_real ? real_vector(b, call.reals(name)) : integer_vector(b, call.integers(name));
  Value is_missing = is_real ? equal(b, x, real) : equal(b, cast(b, x, DType::i64), number(b, integer));
  if (is_real && std::isnan(real)) is_missing = is_nan(b, x);
  return where(b, is_missing, per_feature(call, cast(b, list, x->dtype()), name), x);
}

Item binarize(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  return cast(b, less(b, call.real("threshold", 0), is_float(x->dtype()) ? x : cast(b, x, DType::f64)), x->dtype());
}

Item extract_features(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0)->rank() == 1 ? unsqueeze(b, call.input(0), 0) : call.input(0);
  return take(b, x, flattened(b, call.input(1)), -1);
}

Item join_features(Call& call) {
  Builder& b = call.b;
  const Ints widths = call.integers("inputdimensions");
  if (widths.size() != call.input_count()) fail("it has {} widths for {} inputs", widths.size(), call.input_count());
  Values pieces;
  for (std::size_t i = 0; i < widths.size(); ++i) {
    if (widths[i] < 0) fail("the attribute 'inputdimensions' is {}, which is out of range", widths);
    const Value x = call.input(i)->rank() < 2 ? unsqueeze(b, call.input(i), 0) : call.input(i);
    const Value rows = reshape(b, cast(b, x, DType::f32), {x->extent(0), sym::product(axes_from(x, 1))});
    pieces.push_back(pad_axis(b, rows, 1, 0, widths[i] - rows->extent(1)));
  }
  return concat(b, pieces, 1);
}

/// Integers that are equal where the elements are, or where both are NaN.
Value comparable_keys(Builder& b, Value x) {
  return cast(b, is_float(x->dtype()) ? ordered_keys(b, x) : x, DType::i64);
}

/// The place of each element among the constant `keys`, or their number if it is not there. Of equal keys the last
/// counts. It is a binary search with no branches.
Value places_among(Call& call, const Item& keys, const Item& elements) {
  Builder& b = call.b;
  if (keys.holds_strings != elements.holds_strings ||
      is_float(keys.value->dtype()) != is_float(elements.value->dtype()))
    fail("its input and its keys must both be strings, both be integers or both be floats");
  const DType dtype = keys.value->dtype() == DType::f64 ? DType::f64 : elements.value->dtype();
  const Tensor list = call.fixed(keys.value);
  std::map<Int, Int> places;
  for (Int i = 0; i < list.size(); ++i) {
    const Number key = element(list, i);
    if (!is_float(dtype)) places[key.integer] = i;
    if (is_float(dtype)) places[std::isnan(key.real) ? nan_key(dtype) : ordered_key(key.real, dtype)] = i;
  }
  if (places.empty()) return full(b, elements.value->shape(), 0, DType::i64);
  Ints sorted;
  Ints origins;
  for (const auto& [key, place] : places) {
    sorted.push_back(key);
    origins.push_back(place);
  }
  sorted.resize(std::bit_ceil(sorted.size()), sorted.back());
  origins.resize(sorted.size(), origins.back());
  const Value table = integer_vector(b, sorted);
  const Value x = comparable_keys(b, is_float(dtype) ? cast(b, elements.value, dtype) : elements.value);
  Value at = full(b, x->shape(), 0, DType::i64);
  for (std::size_t step = sorted.size() / 2; step > 0; step /= 2) {
    const Value further = add(b, at, static_cast<double>(step));
    at = where(b, less_equal(b, take(b, table, further, 0), x), further, at);
  }
  return where(b, equal(b, take(b, table, at, 0), x), take(b, integer_vector(b, origins), at, 0),
               static_cast<double>(list.size()));
}

/// A vector, from whichever of the attributes `<prefix>_strings`, `_int64s`, `_floats` and `_tensor` the node has.
Item typed_list(Call& call, Text prefix) {
  Items found;
  for (const auto& [name, attribute] : call.attributes()) {
    if (!name.starts_with(prefix)) continue;
    if (name.ends_with("_strings")) found.push_back(string_vector(call, name));
    if (name.ends_with("_int64s")) found.emplace_back(integer_vector(call.b, call.integers(name)));
    if (name.ends_with("_floats")) found.emplace_back(real_vector(call.b, call.reals(name)));
    if (name.ends_with("_tensor")) found.push_back(call.constant_attribute(name));
  }
  if (found.size() > 1) std::erase_if(found, [](const Item& list) { return list.value->elements() == 0; });
  if (found.size() != 1) fail("it needs exactly one of the attributes '{}_*'", prefix);
  if (found[0].value->rank() != 1) fail("its {} must be a vector, not {}", prefix, to_string(found[0].value->type));
  return found[0];
}

/// What a key that is not listed becomes.
Value default_for(Call& call, const Item& values) {
  Builder& b = call.b;
  const DType dtype = values.value->dtype();
  const Int string = call.code_of(call.text("default_string", unused_label));
  const Int integer = call.integer("default_int64", -1);
  const double real = call.real("default_float", -0.0);
  if (call.has_attribute("default_tensor")) {
    const Item given = call.constant_attribute("default_tensor");
    if (given.holds_strings != values.holds_strings || given.value->dtype() != dtype || given.value->elements() != 1)
      fail("the attribute 'default_tensor' must be one element of the values' type");
    return flattened(b, given.value);
  }
  if (is_float(dtype)) return real_vector(b, {real}, dtype);
  return cast(b, integer_vector(b, {values.holds_strings ? string : integer}), dtype);
}

Item translate(Call& call, const Item& keys, const Item& values) {
  Builder& b = call.b;
  if (keys.value->elements() != values.value->elements())
    fail("it has {} keys and {} values", keys.value->elements(), values.value->elements());
  call.input(0);
  const Value table = concat(b, {values.value, default_for(call, values)}, 0);
  return as_strings_if(values.holds_strings, take(b, table, places_among(call, keys, call.item(0)), 0));
}

Item translate_either_way(Call& call, const Item& strings, const Item& integers) {
  return call.item(0).holds_strings ? translate(call, strings, integers) : translate(call, integers, strings);
}

Item encode_labels(Call& call) {
  if (call.opset > 1) return translate(call, typed_list(call, "keys"), typed_list(call, "values"));
  const Item classes = string_vector(call, "classes_strings");
  return translate_either_way(call, classes,
                              integer_vector(call.b, axes_between(0, call.fixed(classes.value->elements()))));
}

Item map_categories(Call& call) {
  return translate_either_way(call, string_vector(call, "cats_strings"),
                              integer_vector(call.b, call.integers("cats_int64s")));
}

Item encode_one_hot(Call& call) {
  Builder& b = call.b;
  const Item categories = typed_list(call, "cats");
  const Expr count = categories.value->elements();
  const Item x = as_strings_if(call.item(0).holds_strings, cast(b, call.input(0), DType::i64));
  Value place = places_among(call, categories, x);
  // The place of an unknown category is out of range here, which fails the run.
  if (!call.flag("zeros", true)) place = take(b, arange(b, count), place, 0);
  return cast(b, one_hot(b, place, count, -1), DType::f32);
}

Item zip_map(Call& call) {
  const Item labels = class_labels(call, "classlabels_int64s");
  const Value rows = feature_rows(call, DType::f32);
  call.b.unify(rows->extent(1), labels.value->elements(), "there must be a label for each column");
  return Item(Map{labels.value, rows, labels.holds_strings});
}

Map map_input(Call& call) {
  const Item& item = call.item(0);
  if (item.kind != Item::Kind::map || item.map.values->rank() != 1) fail("input 0 must be a map");
  return item.map;
}

/// [1, width], with each value at its place. The place `width` is none, and what gets no value is zero or "".
Value spread_out(Call& call, Value values, Value places, Expr width) {
  Builder& b = call.b;
  const auto fill = static_cast<double>(call.item(0).holds_strings ? call.code_of("") : 0);
  const Value filled = put(b, full(b, {width + 1}, fill, values->dtype()), places, values);
  return unsqueeze(b, slice(b, filled, 0, 0, width), 0);
}

Item vectorize_dictionary(Call& call) {
  const auto [keys, values, has_string_keys] = map_input(call);
  const Item vocabulary = has_string_keys ? string_vector(call, "string_vocabulary")
                                          : integer_vector(call.b, call.integers("int64_vocabulary"));
  const Value places = places_among(call, vocabulary, as_strings_if(has_string_keys, keys));
  const Value row = spread_out(call, values, places, vocabulary.value->elements());
  // A word that is listed twice gets its value twice.
  return as_strings_if(call.item(0).holds_strings, take(call.b, row, places_among(call, vocabulary, vocabulary), 1));
}

Item cast_map(Call& call) {
  Builder& b = call.b;
  const auto [keys, values, has_string_keys] = map_input(call);
  if (has_string_keys) fail("its keys must be integers");
  const Text to = call.choice("cast_to", {"TO_FLOAT", "TO_INT64", "TO_STRING"});
  if (call.item(0).holds_strings != (to == "TO_STRING")) refuse_text();
  const Int width = count_attribute(call, "max_map", 1);
  Value row = nullptr;
  if (call.choice("map_form", {"DENSE", "SPARSE"}) == "DENSE") {
    row = unsqueeze(b, take(b, values, argsort(b, keys, false), 0), 0);
  } else {
    // A negative key gets a place that is out of range, which fails the run.
    const auto end = static_cast<double>(width);
    row = spread_out(call, values, where(b, less(b, keys, 0), end + 1, minimum(b, keys, end)), width);
  }
  return as_strings_if(to == "TO_STRING", cast(b, row, to == "TO_FLOAT" ? DType::f32 : DType::i64));
}

}  // namespace

OpRows ml_feature_ops() {
  return {
      {"ai.onnx.ml::ArrayFeatureExtractor", extract_features},
      {"ai.onnx.ml::Binarizer", binarize},
      {"ai.onnx.ml::CastMap", cast_map},
      {"ai.onnx.ml::CategoryMapper", map_categories},
      {"ai.onnx.ml::DictVectorizer", vectorize_dictionary},
      {"ai.onnx.ml::FeatureVectorizer", join_features},
      {"ai.onnx.ml::Imputer", impute},
      {"ai.onnx.ml::LabelEncoder", encode_labels},
      {"ai.onnx.ml::Normalizer", normalize},
      {"ai.onnx.ml::OneHotEncoder", encode_one_hot},
      {"ai.onnx.ml::Scaler", scale},
      {"ai.onnx.ml::ZipMap", zip_map},
  };
}

}  // namespace ferrule::onnx
