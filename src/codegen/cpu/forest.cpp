// The sum of a forest's leaves. A task has a block of rows: it stores their keys, and takes them through one tree after
// another, so that each tree is fetched once for the block.
//
// A walk is a chain of dependent loads whose turns no processor can predict. So the next node is loaded and not
// branched to, and several walks are interleaved to hide the latency: neighbouring rows in one tree, or, for the rows
// that are left over, neighbouring trees for one row. Either way a row's leaves are added in the order of the trees.
#include "ops/forest.hpp"

#include "base/check.hpp"
#include "codegen/cpu/algorithms.hpp"

namespace ferrule::cpu {
namespace {

using ir::Forest;

// One more would not find a register on x86.
constexpr int interleaved_walks = 8;
// A block's keys should leave most of the second-level cache to the tree.
constexpr Int most_key_bytes = 128 << 10;
constexpr Int most_block_rows = 1024;
constexpr Int blocks_per_thread = 4;
constexpr Int cycles_per_walk = 30;

class ForestSchedule {
 public:
  ForestSchedule(const lir::Kernel& kernel, const Target& target)
      : kernel_(kernel),
        f_(target),
        lanes_(target.lanes),
        reader_(f_, kernel, position_axis(kernel), lanes_),
        key_(type_of(Forest::keys_operand)),
        value_(type_of(Forest::values_operand)),
        copies_(kernel.extents[1].constant().value()),
        features_(row_length(kernel).constant().value()) {}

  Schedule build() {
    const Expr rows = kernel_.extents[0];
    const Int row_bytes = copies_ * features_ * key_.bytes();
    const Int most_groups =
        std::clamp(most_key_bytes / row_bytes, Int{interleaved_walks}, most_block_rows) / interleaved_walks;
    const Expr wanted_blocks = sym::max(thread_count(kernel_), 1) * blocks_per_thread;
    const Expr block =
        sym::clamp(sym::ceil_div(rows, wanted_blocks * interleaved_walks), 1, most_groups) * interleaved_walks;
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      const Operand first = f_.mul(task, reader_.size(block));
      run_block(first, f_.min(reader_.size(block), f_.sub(reader_.size(rows), first)));
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::ceil_div(rows, block),
            .cycles_per_task = sym::min(block, rows) * (size(ir::forest_trees) * cycles_per_walk + features_),
            .scratch_bytes = block * row_bytes + lanes_ * key_.bytes()};
  }

 private:
  struct Walk {
    Operand keys;  ///< The address of its row's.
    Operand root;
  };

  const lir::Instruction& operand(Forest::Operand which) const {
    return kernel_.body[algorithm_operands(kernel_)[which]];
  }
  Type type_of(Forest::Operand which) const { return memory_type(operand(which).dtype); }
  Int size(ir::ForestSize which) const { return algorithm_size(kernel_, which).constant().value(); }

  /// The address of an element of a table.
  Operand table(Forest::Operand which, const Operand& offset) {
    const lir::Access& start = operand(which).access;
    ensure(kernel_.buffers.at(start.buffer) == operand(which).dtype, "a forest's table is stored in another type");
    const Type type = type_of(which);
    return f_.address(f_.address(f_.argument(start.buffer, pointer), type, reader_.size(start.offset)), type, offset);
  }

  Operand word(Type type, const Operand& from, const Operand& offset) {
    return f_.convert("sext", f_.load(type, f_.address(from, type, offset)), "i64");
  }
  Operand of_tree(const Operand& tree, Forest::TreeField field) {
    return word(i32, table(Forest::trees_operand, f_.mul(tree, int{Forest::tree_fields})), int{field});
  }
  Operand keys_of(const Operand& row) { return f_.address(f_.scratch, key_, f_.mul(row, copies_ * features_)); }

  /// A last vector runs over into what is stored next.
  void store_keys(const Operand& row, const Operand& to) {
    for (Int copy = 0; copy < copies_; ++copy) {
      f_.loop(0, features_, lanes_, [&](const Operand& at) {
        const Operand keys = reader_.read_all({Forest::keys_operand}, {row, copy, at}, f_.sub(features_, at)).front();
        f_.store(keys, f_.address(to, key_, f_.add(at, copy * features_)));
      });
    }
  }

  /// A walk that has arrived stays at its leaf until all have.
  Operands leaves_of(const std::vector<Walk>& walks) {
    const Operand branches = table(Forest::nodes_operand, size(ir::forest_leaves) * Forest::node_fields);
    std::vector<Variable> nodes;
    for (const Walk& walk : walks) nodes.push_back(f_.variable(walk.root));
    const auto some_go_on = [&] {
      Operand signs = -1;
      for (const Variable& node : nodes) signs = f_.binary("and", f_.get(node), signs);
      return f_.less(-1, signs);
    };
    f_.loop_while(some_go_on, [&] {
      for (std::size_t i = 0; i < walks.size(); ++i) {
        const Operand node = f_.address(branches, key_, f_.get(nodes[i]));
        const Operand key = f_.load(key_, f_.address(walks[i].keys, key_, word(key_, node, int{Forest::column})));
        const Operand is_above = f_.less(f_.load(key_, f_.address(node, key_, int{Forest::threshold})), key);
        f_.set(nodes[i], word(key_, f_.address(node, key_, int{Forest::below}), f_.convert("zext", is_above, "i64")));
      }
    });
    Operands leaves;
    for (const Variable& node : nodes) leaves.push_back(f_.get(node));
    return leaves;
  }

  void add_leaf(const Operand& leaf, const Operand& to) {
    const Int width = size(ir::forest_width);
    const Operand number = f_.add(f_.binary("sdiv exact", leaf, int{Forest::node_fields}), size(ir::forest_leaves));
    const Operand from = table(Forest::values_operand, f_.mul(number, width));
    const auto add = [&](const Operand& at, Int count) {
      const Type vector = value_.times(static_cast<int>(count));
      const Operand sum = f_.address(to, value_, at);
      f_.store(f_.binary("fadd", f_.load(vector, sum), f_.load(vector, f_.address(from, value_, at))), sum);
    };
    const Int whole = width / lanes_ * lanes_;
    if (whole > 0) f_.loop(0, whole, lanes_, [&](const Operand& at) { add(at, lanes_); });
    if (whole < width) add(whole, width - whole);
  }

  void run_block(const Operand& first, const Operand& count) {
    const Int trees = size(ir::forest_trees);
    const Int targets = size(ir::forest_targets);
    const Operand sums = reader_.result(f_.mul(first, targets));
    const auto sums_of = [&](const Operand& row, const Operand& tree) {
      const Operand target = size(ir::forest_width) == targets ? 0 : of_tree(tree, Forest::first_target);
      return f_.address(sums, value_, f_.add(f_.mul(row, targets), target));
    };
    f_.loop(0, count, 1, [&](const Operand& row) { store_keys(f_.add(first, row), keys_of(row)); });
    f_.loop(0, f_.mul(count, targets), 1,
            [&](const Operand& at) { f_.store(real(0, value_), f_.address(sums, value_, at)); });

    const Operand grouped = f_.binary("and", count, -interleaved_walks);
    f_.when(f_.less(0, grouped), [&] {
      f_.loop(0, trees, 1, [&](const Operand& tree) {
        const Operand root = of_tree(tree, Forest::root);
        f_.loop(0, grouped, interleaved_walks, [&](const Operand& row) {
          // One register then serves all the rows.
          const Operand keys = f_.opaque(keys_of(row));
          std::vector<Walk> walks;
          for (int i = 0; i < interleaved_walks; ++i)
            walks.push_back({f_.address(keys, key_, i * copies_ * features_), root});
          const Operand to = sums_of(row, tree);
          for (Int i = 0; const Operand& leaf : leaves_of(walks)) add_leaf(leaf, f_.address(to, value_, targets * i++));
        });
      });
    });

    const auto walk_trees = [&](const Operand& tree, Int together) {
      f_.loop(grouped, count, 1, [&](const Operand& row) {
        const Operand keys = keys_of(row);
        std::vector<Walk> walks;
        for (Int i = 0; i < together; ++i) walks.push_back({keys, of_tree(f_.add(tree, i), Forest::root)});
        for (Int i = 0; const Operand& leaf : leaves_of(walks)) add_leaf(leaf, sums_of(row, f_.add(tree, i++)));
      });
    };
    const Int whole = trees / interleaved_walks * interleaved_walks;
    if (whole > 0)
      f_.loop(0, whole, interleaved_walks, [&](const Operand& tree) { walk_trees(tree, interleaved_walks); });
    if (whole < trees) walk_trees(whole, trees - whole);
  }

  const lir::Kernel& kernel_;
  Function f_;
  const int lanes_;
  const OperandReader reader_;
  const Type key_;
  const Type value_;
  const Int copies_;
  const Int features_;
};

}  // namespace

Schedule schedule_forest(const lir::Kernel& kernel, const Target& target) {
  return ForestSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
