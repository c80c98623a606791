// Tree ensembles. Each op lists its nodes in parallel attributes, which are read into `Trees`.
#include <cmath>
#include <unordered_map>

#include "import/onnx/ops/families.hpp"
#include "import/onnx/ops/ml_scores.hpp"
#include "import/onnx/trees.hpp"

namespace ferrule::onnx {
namespace {

using Reals = std::vector<double>;
using Test = Trees::Test;

/// In the order that TreeEnsemble numbers them.
enum class Aggregate : std::uint8_t { average, sum, min, max };

template <class List>
List with_length(List list, Text name, std::size_t length) {
  if (list.size() != length) fail("the attribute '{}' has {} entries, and needs {}", name, list.size(), length);
  return list;
}

Ints integer_list(Call& call, Text name, std::size_t length) {
  return with_length(call.integers(name, Ints{}), name, length);
}

/// For each node, whether NaN passes its test.
Ints nan_flags(Call& call, std::size_t length) {
  constexpr Text name = "nodes_missing_value_tracks_true";
  return call.integers(name, Ints{}).empty() ? Ints(length) : integer_list(call, name, length);
}

Reals tensor_elements(Call& call, Text name) {
  return call.has_attribute(name) ? call.fixed_reals(constant(call.b, call.tensor(name))) : Reals{};
}

/// Doubles come in a tensor of another name.
Reals real_list(Call& call, Text floats, Text tensor) {
  const Reals listed = call.reals(floats, Reals{});
  const Reals precise = tensor_elements(call, tensor);
  if (!listed.empty() && !precise.empty()) fail("it has both '{}' and '{}'", floats, tensor);
  return listed.empty() ? precise : listed;
}

template <class Enum>
Enum numbered(double number, Enum last, Text name) {
  if (!(number >= 0 && number <= static_cast<double>(last))) fail("the attribute '{}' cannot hold {}", name, number);
  return static_cast<Enum>(number);
}

Test test_named(Text name) {
  constexpr auto names = std::to_array<Text>(
      {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"});
  const auto test = static_cast<Test>(std::ranges::find(names, name) - names.begin());
  if (test > Test::none || test == Test::member) fail("a node has the unknown mode '{}'", name);
  return test;
}

/// The attributes of the leaves' weights, which classifiers and regressors name differently.
struct WeightNames {
  Text trees, nodes, targets, floats, tensor;
};

/// For the two older ops, whose nodes have a tree's id and an id in that tree.
Trees trees_by_id(Call& call, const WeightNames& names, Int targets) {
  call.ignore("nodes_hitrates");  // Hints for the order of the tests.
  call.ignore("nodes_hitrates_as_tensor");
  const Ints tree_ids = call.integers("nodes_treeids", Ints{});
  const std::size_t count = tree_ids.size();
  const Ints ids = integer_list(call, "nodes_nodeids", count);
  std::map<Int, std::unordered_map<Int, Int>> places;
  for (std::size_t i = 0; i < count; ++i) {
    if (!places[tree_ids[i]].emplace(ids[i], i).second)
      fail("tree {} has two nodes with the id {}", tree_ids[i], ids[i]);
  }
  const auto place_of = [&](Int tree, Int id) {
    const auto& nodes = places[tree];
    if (!nodes.contains(id)) fail("tree {} has no node {}", tree, id);
    return nodes.at(id);
  };

  Trees trees{.nodes = std::vector<Trees::Node>(count), .targets = targets};
  const auto modes = with_length(call.texts("nodes_modes", std::vector<Text>{}), "nodes_modes", count);
  const Reals values = with_length(real_list(call, "nodes_values", "nodes_values_as_tensor"), "nodes_values", count);
  const Ints features = integer_list(call, "nodes_featureids", count);
  const Ints passed = integer_list(call, "nodes_truenodeids", count);
  const Ints failed = integer_list(call, "nodes_falsenodeids", count);
  const Ints passes_nan = nan_flags(call, count);
  std::vector<bool> is_child(count);
  for (std::size_t i = 0; i < count; ++i) {
    const Test test = test_named(modes[i]);
    if (test == Test::none) continue;
    const std::array children{place_of(tree_ids[i], passed[i]), place_of(tree_ids[i], failed[i])};
    trees.nodes[i] = {test, passes_nan[i] != 0, features[i], {values[i]}, children};
    is_child[children[0]] = is_child[children[1]] = true;
  }
  // A tree starts at the first of its nodes that is no child. A leaf that nothing leads to does not count.
  std::set<Int> rooted;
  for (std::size_t i = 0; i < count; ++i) {
    const bool is_stray = trees.nodes[i].test == Test::none && places[tree_ids[i]].size() > 1;
    if (!is_child[i] && !is_stray && rooted.insert(tree_ids[i]).second) trees.roots.push_back(static_cast<Int>(i));
  }
  for (const auto& [tree, nodes] : places) {
    if (!rooted.contains(tree)) fail("tree {} has a cycle", tree);
  }

  const Reals weights = real_list(call, names.floats, names.tensor);
  const Ints of_tree = integer_list(call, names.trees, weights.size());
  const Ints of_node = integer_list(call, names.nodes, weights.size());
  const Ints of_target = integer_list(call, names.targets, weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    // Some converters give branches weights too, which no row ever ends at.
    Trees::Node& node = trees.nodes[place_of(of_tree[i], of_node[i])];
    if (node.test == Test::none) node.weights.push_back({of_target[i], weights[i]});
  }
  return trees;
}

/// For TreeEnsemble, which lists branches and leaves apart. Here the leaves follow the branches.
Trees trees_by_place(Call& call) {
  call.ignore("nodes_hitrates");
  const Reals splits = tensor_elements(call, "nodes_splits");
  const std::size_t count = splits.size();
  const Reals modes = with_length(tensor_elements(call, "nodes_modes"), "nodes_modes", count);
  const Ints features = integer_list(call, "nodes_featureids", count);
  const Ints passes_nan = nan_flags(call, count);
  const Reals weights = tensor_elements(call, "leaf_weights");
  const Ints targets = integer_list(call, "leaf_targetids", weights.size());
  const auto place_of = [&](Int number, bool is_leaf) {
    if (number < 0 || number >= std::ssize(is_leaf ? weights : splits))
      fail("there is no {} {}", is_leaf ? "leaf" : "node", number);
    return is_leaf ? number + std::ssize(splits) : number;
  };
  const auto children = [&](Text numbers, Text flags) {
    Ints places = integer_list(call, numbers, count);
    const Ints is_leaf = integer_list(call, flags, count);
    for (std::size_t i = 0; i < count; ++i) places[i] = place_of(places[i], is_leaf[i] != 0);
    return places;
  };
  const Ints passed = children("nodes_truenodeids", "nodes_trueleafs");
  const Ints failed = children("nodes_falsenodeids", "nodes_falseleafs");

  Trees trees{.targets = count_attribute(call, "n_targets")};
  const Reals members = tensor_elements(call, "membership_values");
  auto next_member = members.begin();
  for (std::size_t i = 0; i < count; ++i) {
    const Test test = numbered(modes[i], Test::member, "nodes_modes");
    trees.nodes.push_back({test, passes_nan[i] != 0, features[i], {splits[i]}, {passed[i], failed[i]}});
    if (test != Test::member) continue;
    // NaN ends each set.
    if (next_member == members.end()) fail("the attribute 'membership_values' has no set for node {}", i);
    const auto end = std::find_if(next_member, members.end(), [](double value) { return std::isnan(value); });
    trees.nodes.back().values.assign(next_member, end);
    next_member = end == members.end() ? end : end + 1;
  }
  for (std::size_t i = 0; i < weights.size(); ++i) trees.nodes.push_back({.weights = {{targets[i], weights[i]}}});
  for (const Int root : call.integers("tree_roots")) trees.roots.push_back(place_of(root, false));
  return trees;
}

Value aggregated(Call& call, const Trees& trees, Aggregate aggregate) {
  constexpr std::array combine{Scalar::add, Scalar::add, Scalar::min, Scalar::max};
  const Value x = feature_rows(call, real_type_for(call.input(0)->dtype()));
  const Value scores = apply_trees(call.b, x, trees, combine.at(static_cast<std::size_t>(aggregate)));
  if (aggregate != Aggregate::average || trees.roots.empty()) return scores;
  return div(call.b, scores, static_cast<double>(trees.roots.size()));
}

Value with_base(Call& call, Value scores, const Reals& base) {
  if (base.empty()) return scores;
  const Reals each = base.size() == 1 ? base : with_length(base, "base_values", call.fixed(scores->extent(1)));
  return add(call.b, scores, real_vector(call.b, each, scores->dtype()));
}

Item tree_ensemble(Call& call) {
  const auto choice = [&](Text name, Int otherwise, auto last) {
    return numbered(static_cast<double>(call.integer(name, otherwise)), last, name);
  };
  const Value scores = aggregated(call, trees_by_place(call), choice("aggregate_function", 1, Aggregate::max));
  const Value y = transformed(call.b, scores, choice("post_transform", 0, Transform::probit));
  return cast(call.b, y, call.input(0)->dtype());
}

Item tree_regressor(Call& call) {
  const WeightNames names{"target_treeids", "target_nodeids", "target_ids", "target_weights",
                          "target_weights_as_tensor"};
  static const std::map<Text, Aggregate> aggregates{
      {"AVERAGE", Aggregate::average}, {"SUM", Aggregate::sum}, {"MIN", Aggregate::min}, {"MAX", Aggregate::max}};
  const Aggregate aggregate = aggregates.at(call.choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"}));
  const Value sums = aggregated(call, trees_by_id(call, names, count_attribute(call, "n_targets", 1)), aggregate);
  const Value scores = with_base(call, sums, real_list(call, "base_values", "base_values_as_tensor"));
  return cast(call.b, transformed(call.b, scores, transform_of(call)), DType::f32);
}

Item tree_classifier(Call& call) {
  Builder& b = call.b;
  const WeightNames names{"class_treeids", "class_nodeids", "class_ids", "class_weights", "class_weights_as_tensor"};
  const Item labels = class_labels(call, "classlabels_int64s");
  const Int classes = call.fixed(labels.value->elements());
  Reals base = real_list(call, "base_values", "base_values_as_tensor");
  const Ints ids = call.integers(names.targets, Ints{});
  if (classes != 2 || std::ranges::count(ids, 0) < std::ssize(ids)) {
    const Value scores = with_base(call, aggregated(call, trees_by_id(call, names, classes), Aggregate::sum), base);
    return classified(call, labels, arg_extremum(b, Scalar::max, scores, 1),
                      transformed(b, scores, transform_of(call)));
  }
  // Converters give two classes one score: the second's, listed as the first's. As in ONNX Runtime, it is taken for a
  // probability unless a weight is negative.
  if (base.size() == 2) base.pop_back();
  const Value score = with_base(call, aggregated(call, trees_by_id(call, names, 1), Aggregate::sum), base);
  const bool is_probability =
      std::ranges::none_of(real_list(call, names.floats, names.tensor), [](double weight) { return weight < 0; });
  return classified(call, labels, less(b, is_probability ? 0.5 : 0, score),
                    of_both_classes(b, score, is_probability, transform_of(call)));
}

}  // namespace

OpRows ml_tree_ops() {
  return {
      {"ai.onnx.ml::TreeEnsemble", tree_ensemble},
      {"ai.onnx.ml::TreeEnsembleClassifier", tree_classifier},
      {"ai.onnx.ml::TreeEnsembleRegressor", tree_regressor},
  };
}

}  // namespace ferrule::onnx
