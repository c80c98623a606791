#include "import/onnx/trees.hpp"

#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "ops/shorthand.hpp"

namespace ferrule::onnx {
namespace {

using namespace ir;
using Test = Trees::Test;

// The tables are indexed by 32-bit words. A small file could otherwise ask for far more, by sharing nodes between
// trees.
constexpr Int max_table_words = Int{1} << 30;

void check_table_size(std::size_t words) {
  if (words > max_table_words) fail("the trees need a table of more than {} words", max_table_words);
}

/// Each node of a tree once, after its children.
Ints in_postorder(const Trees& trees, std::size_t tree, std::vector<std::size_t>& marks) {
  const std::size_t entered = 2 * tree + 1;
  const std::size_t finished = entered + 1;
  Ints order;
  for (std::vector<std::pair<Int, bool>> stack{{trees.roots[tree], false}}; !stack.empty();) {
    const auto [number, is_leaving] = stack.back();
    stack.pop_back();
    if (number < 0 || number >= std::ssize(trees.nodes)) fail("tree {} names a node that does not exist", tree);
    if (is_leaving) {
      marks[number] = finished;
      order.push_back(number);
    }
    if (marks[number] == finished) continue;
    if (marks[number] == entered) fail("tree {} has a cycle", tree);
    marks[number] = entered;
    stack.emplace_back(number, true);
    if (trees.nodes[number].test == Test::none) continue;
    for (const Int child : trees.nodes[number].children) stack.emplace_back(child, false);
  }
  return order;
}

Tensor integer_tensor(const Ints& words, DType dtype, const Ints& shape) {
  const Tensor tensor(dtype, shape);
  for (Int i = 0; i < tensor.size(); ++i) store_element(dtype, tensor.data(), i, {.integer = words[i]});
  return tensor;
}

class TableWriter {
 public:
  TableWriter(const Trees& trees, DType compared, Scalar combine)
      : trees_(trees), compared_(compared), combine_(combine), names_(trees.nodes.size()) {
    std::vector<std::size_t> marks(trees.nodes.size());
    std::size_t visited = 0;
    for (std::size_t tree = 0; tree < trees.roots.size(); ++tree) {
      survey(orders_.emplace_back(in_postorder(trees, tree, marks)));
      check_table_size(visited += orders_.back().size());
    }
  }

  /// The features up to the last that is tested.
  Int features = 1;
  /// Whether some branch needs the second copy of those, in which NaN is the least.
  bool sends_nan_below = false;

  Forest write(DType summed) {
    Ints tree_words;
    for (std::size_t tree = 0; tree < orders_.size(); ++tree) {
      const Int first = std::min(lowest_targets_[tree], trees_.targets - width_);
      for (const Int number : orders_[tree]) {
        const Trees::Node& node = trees_.nodes[number];
        names_[number] = node.test == Test::none ? leaf_for(node, first) : branch_for(node);
      }
      tree_words.insert(tree_words.end(), {names_[trees_.roots[tree]], first});
    }
    const Int leaves = std::max<Int>(std::ssize(leaf_names_), 2);
    Ints words;
    for (Int name = -leaves * Forest::node_fields; name < 0; name += Forest::node_fields)
      words.insert(words.end(), {0, 0, name, name});
    words = joined(std::move(words), branch_words_);
    const Tensor values = zeroed_tensor(summed, {leaves, width_});
    for (const auto& [row, name] : leaf_names_) {
      for (Int at = (name / Forest::node_fields + leaves) * width_; const Int bits : row)
        store_element(summed, values.data(), at++, number_of(std::bit_cast<double>(bits), summed));
    }
    return {integer_tensor(words, compared_ == DType::f64 ? DType::i64 : DType::i32, {std::ssize(words)}),
            integer_tensor(tree_words, DType::i32, {std::ssize(orders_), Forest::tree_fields}), values, trees_.targets};
  }

 private:
  void survey(const Ints& order) {
    Int lowest = trees_.targets;
    Int highest = 0;
    for (const Int number : order) {
      const Trees::Node& node = trees_.nodes[number];
      if (node.test != Test::none) {
        if (node.feature < 0 || node.feature > max_table_words / 2) fail("there is no feature {}", node.feature);
        features = std::max(features, node.feature + 1);
      }
      for (const auto& [target, value] : node.weights) {
        if (target < 0 || target >= trees_.targets)
          fail("a leaf has a weight for target {}, and there are {}", target, trees_.targets);
        lowest = std::min(lowest, target);
        highest = std::max(highest, target);
      }
    }
    lowest_targets_.push_back(lowest);
    width_ = std::max(width_, highest - lowest + 1);
  }

  /// Equal leaves are one. A forest that is grown until its leaves are pure then has one for each class.
  Int leaf_for(const Trees::Node& node, Int first_target) {
    check_table_size((leaf_names_.size() + 1) * width_);
    Ints row(width_, std::bit_cast<Int>(identity_of(combine_, DType::f64).real));
    for (const auto& [target, value] : node.weights) {
      Int& bits = row[target - first_target];
      const std::array<Number, 2> terms{{{.real = std::bit_cast<double>(bits)}, {.real = value}}};
      bits = std::bit_cast<Int>(evaluate(combine_, DType::f64, DType::f64, terms).real);
    }
    return leaf_names_.emplace(std::move(row), -(std::ssize(leaf_names_) + 1) * Forest::node_fields).first->second;
  }

  Int split(Int column, Int threshold, Int below, Int above) {
    if (below == above) return below;
    check_table_size(branch_words_.size());
    branch_words_.insert(branch_words_.end(), {threshold, column, below, above});
    return std::ssize(branch_words_) - Forest::node_fields;
  }

  /// A binary search among sorted keys.
  Int search(Int column, std::span<const Int> members, Int found, Int missing) {
    if (members.empty()) return missing;
    const std::size_t middle = members.size() / 2;
    const Int lower = search(column, members.first(middle), found, missing);
    const Int upper = search(column, members.subspan(middle + 1), found, missing);
    return split(column, members[middle] - 1, lower, split(column, members[middle], found, upper));
  }

  Int membership_for(const Trees::Node& node, Int passed, Int failed) {
    std::set<Int> members;
    for (const double value : node.values) {
      if (!std::isnan(value)) members.insert(ordered_key(value, compared_));
    }
    // NaN is unequal to everything anyway.
    if (node.test == Test::unequal) return search(node.feature, Ints(members.begin(), members.end()), failed, passed);
    if (node.passes_nan) members.insert(nan_key(compared_));
    return search(node.feature, Ints(members.begin(), members.end()), passed, failed);
  }

  Int branch_for(const Trees::Node& node) {
    const Int passed = names_[node.children[0]];
    const Int failed = names_[node.children[1]];
    if (node.test >= Test::equal) return membership_for(node, passed, failed);
    const double value = node.values.front();
    if (std::isnan(value))
      return split(node.feature, nan_key(compared_) - 1, failed, node.passes_nan ? passed : failed);
    const bool passes_below = node.test == Test::at_most || node.test == Test::below;
    const bool ties_go_above = node.test == Test::below || node.test == Test::at_least;
    const bool is_nan_below = node.passes_nan == passes_below;
    sends_nan_below |= is_nan_below;
    return split(node.feature + (is_nan_below ? features : 0), ordered_key(value, compared_) - (ties_go_above ? 1 : 0),
                 passes_below ? passed : failed, passes_below ? failed : passed);
  }

  const Trees& trees_;
  const DType compared_;
  const Scalar combine_;
  std::vector<Ints> orders_;
  Ints lowest_targets_;
  Int width_ = 1;
  Ints names_;  ///< What each node of the current tree has become.
  Ints branch_words_;
  std::map<Ints, Int> leaf_names_;  ///< By the bits of their values, which may be NaN.
};

bool needs_f64(const Trees& trees) {
  const auto is_wide = [](double value) { return !std::isnan(value) && number_of(value, DType::f32).real != value; };
  return std::ranges::any_of(trees.nodes,
                             [&](const Trees::Node& node) { return std::ranges::any_of(node.values, is_wide); });
}

}  // namespace

Value apply_trees(Builder& b, Value x, const Trees& trees, Scalar combine) {
  const DType summed = x->dtype() == DType::f64 ? DType::f64 : DType::f32;
  if (trees.roots.empty()) return full(b, {x->extent(0), trees.targets}, 0, summed);
  const DType compared = needs_f64(trees) ? DType::f64 : summed;
  TableWriter writer(trees, compared, combine);
  const Forest forest = writer.write(summed);
  b.require(x->extent(1) - writer.features,
            fmt::format("the trees test feature {}, and the input has {}", writer.features - 1, x->extent(1)));
  const Value tested = unsqueeze(b, cast(b, slice(b, x, 1, 0, writer.features), compared), 1);
  Value keys = ordered_keys(b, tested);
  if (writer.sends_nan_below) keys = where(b, equal(b, iota(b, {2, 1}, 0), 0), keys, ordered_keys(b, tested, true));
  const Value scores = apply_forest(b, keys, forest, combine);
  return combine == Scalar::add ? scores : where(b, equal(b, scores, identity_of(combine, summed).real), 0, scores);
}

}  // namespace ferrule::onnx
