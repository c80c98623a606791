// LIR: what a kernel computes, as axes and a scalar body. How it loops is each back end's own affair.
#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <variant>

#include "base/block_format.hpp"
#include "base/scalar.hpp"
#include "ops/algorithms.hpp"
#include "ops/primitives.hpp"
#include "runtime/program.hpp"

namespace ferrule::lir {

/// An element of one of the kernel's buffers. Where a guard is negative there is no such element.
/// The offset may use the variable of a `check`, and so look its row up in a table: that is an indexed access.
struct Access {
  int buffer = -1;
  Expr offset;
  Exprs guards;

  bool operator==(const Access&) const = default;
  /// The checks whose variables it uses.
  std::vector<int> dependencies() const;
};

constexpr int no_site = -1;

/// Instructions are numbered by position, and operands come first. A half-precision value is held as f32, and is
/// rounded only by a cast or a store.
struct Instruction {
  enum class Kind : std::uint8_t {
    constant,  ///< `number`
    index,     ///< `access.offset`, as a value.
    load,      ///< `access`, or `number` where it is guarded. Its operands are checks that only have to run.
    scalar,    ///< `op` of the operands.
    check,     ///< The operand as a position below `access.offset`. Expressions call it variable <its own number>.
               ///< A bad one is reported as `site`, and gives 0.
    reduce,    ///< `op` of the operand over the inner axes. In a register tile, of several operands.
               ///< If it has a `bound_of`, `number` is how many terms there usually are.
    scan,      ///< The same, up to and including this position.
    product,   ///< What the heavy op computed. In attention, its operand is the logit.
    score,     ///< One query times one key, of the attention's scores number `pair`.
  };
  Kind kind;
  DType dtype;
  Scalar op = Scalar::cast;
  std::vector<int> operands;
  Access access;
  Number number;
  int site = 0;  ///< `no_site` if the index is known to be good.
  int pair = 0;  ///< Of a product in a recurrence, the gate. Of a reduction, 1 if that is a product's depth.

  /// The operands, and the checks whose variables it uses.
  std::vector<int> dependencies() const;
  /// Whether a guarded load gives bits that are all zeros.
  bool fills_with_zero() const { return std::bit_cast<Int>(number.real) == 0 && number.integer == 0; }
};

using Body = std::vector<Instruction>;

struct Store {
  Access access;
  int value = 0;
  /// A boolean instruction. Where it is false, nothing is stored.
  std::optional<int> condition;
  /// Combines with what is there. Several positions may then hit one element.
  std::optional<Scalar> combine;

  bool is_plain() const { return !condition && !combine; }
  std::vector<int> dependencies() const;
};

/// It has no inner axes.
struct Elementwise {};

/// Reductions or a scan over the inner axes.
struct Row {};

/// A matrix product or a convolution, with the body as its epilogue. The depth may have several axes.
struct Product {
  enum Axis : std::uint8_t { batch_axis, row_axis, column_axis, depth_axis };
  /// Computes each element of the left operand. Its reductions run over the depth.
  struct Prologue {
    Body body;
    int value = 0;
  };

  DType element;  ///< Of the left operand.
  Access lhs;     ///< Nothing, if there is a prologue.
  Access rhs;
  std::optional<Prologue> prologue;
  /// Whether an operand is contiguous along its rows or columns, and not along the depth. If the left is, both are.
  bool lhs_depth_is_outer = false;
  bool rhs_depth_is_outer = false;
  /// Whether the right operand lies as it came, for the schedule to pack piece by piece.
  bool is_unpacked = false;
  /// If the right operand is quantized. Its access then gives only where the panels start.
  std::optional<BlockLayout> blocks;
  bool rounds_rows = false;  ///< To 8 bits, if that is faster.
  /// Of 8-bit floats: a factor of the right operand, which is the same within each `ir::scaled_square`.
  std::optional<Access> rhs_scales;

  /// Rows that lie together and choose the same right operand.
  struct Runs {
    Access starts;  ///< Of a table with the first row of each run, and then the end of the last.
    Int count = 0;
  };
  /// Whether the right operand depends on the row. It is then the same within each run, or else each row is by itself.
  bool has_experts = false;
  std::optional<Runs> runs;

  /// Tiles of rows that each lie within one run are numbered up to this. Run `r`, which starts at row `s`, has those
  /// from s / height + r on, and some numbers are left over.
  Expr expert_tiles(Expr rows, Int height) const { return runs ? sym::floor_div(rows, height) + runs->count : rows; }
};

/// The body makes logits of scores, and is then the epilogue of their product with the values.
struct Attention {
  enum Axis : std::uint8_t { head_axis, query_axis, value_width_axis, key_axis, key_width_axis, second_width_axis };
  /// A matrix for each head, with contiguous rows.
  struct Operand {
    Access access;
    int row_axis;
    int width_axis;
    std::optional<Access> scales;  ///< If its elements are codes: an f16 for each slab of a row, side by side.
  };
  struct Scores {
    Operand queries;
    Operand keys;
  };

  std::vector<Scores> scores;  ///< A gradient may have a second pair.
  Operand values;
  ir::Zeroing zeroing = ir::Zeroing::none;
  ir::Weighing weighing = ir::Weighing::softmax;
};

/// A 3 x 3 convolution on transformed tiles, with the body as its epilogue.
struct Winograd {
  enum Axis : std::uint8_t { image, height, width, outputs, tile_row, tile_column, point_row, point_column, channels };

  Access tiles;
  Access transformed_kernels;
  Access plain_kernels;
};

/// One of `ops/algorithms.hpp`. The body computes its operands, which are those of the `product` instruction.
/// The axes are [the operands' but for the last, the result's elements | the operands' last, the op's sizes].
struct Algorithm {
  const ir::Op* op;
  // Of a Fourier transform.
  bool is_inverse = false;
  ir::FftLayout layout = ir::FftLayout::rows;
};

/// All the steps of a recurrent layer. Each multiplies a carried value by the weights, and runs the body as its cell,
/// which has a product for each gate. A position loads what it stored itself in the step before.
struct Recurrence {
  enum Axis : std::uint8_t { row, unit, step, gate, depth };
  Access weights;
  /// What each step multiplies, over the depth. An element is -0 until it has been written, and never afterwards.
  Access exchange;
  int fed_back = 0;  ///< The store whose value that is.
};

struct Region;

struct Kernel {
  std::variant<Elementwise, Row, Product, Attention, Winograd, Recurrence, Algorithm> kind;
  Exprs extents;
  int outer_axes = 0;  ///< The first so many are independent of each other.
  std::vector<DType> buffers;
  std::vector<Int> constant_bytes;  ///< For each buffer: its size if it never changes, and otherwise 0.
  int scalars = 0;                  ///< Its integer arguments, which are `parameter(0)` and so on.
  Body body;
  /// At each position, all that they need is loaded before the first is stored. A heavy kernel has one.
  std::vector<Store> stores;
  /// The same work as a fixed encoding, if that was asked for and it has one.
  std::shared_ptr<const Region> region;

  template <class Kind>
  bool is() const {
    return std::holds_alternative<Kind>(kind);
  }
  template <class Kind>
  const Kind& as() const {
    return std::get<Kind>(kind);
  }
  bool is_heavy() const { return !is<Elementwise>() && !is<Row>(); }

  int axes() const { return static_cast<int>(extents.size()); }
  Expr coordinate(int axis) const { return sym::coordinate(axis, extents[axis]); }
  std::span<const Expr> outer_extents() const { return std::span(extents).first(outer_axes); }
  std::span<const Expr> inner_extents() const { return std::span(extents).subspan(outer_axes); }

  /// Of a kernel that has just one.
  const Store& only_store() const;
  bool has_one_plain_store() const { return stores.size() == 1 && stores.front().is_plain(); }
  /// Whether a store combines.
  bool is_atomic() const;

  /// The first instruction of a kind, or the size of the body.
  int find(Instruction::Kind wanted) const;
  bool has(Instruction::Kind wanted) const { return find(wanted) < std::ssize(body); }
  /// The logit in attention.
  int logit() const { return body.at(find(Instruction::Kind::product)).operands.at(0); }
};

using runtime::parameter, runtime::parameter_number;

/// As reports have it.
std::string_view kind_name(const Kernel& kernel);

/// Visits all, and those of instructions that have no buffer too.
void for_each_access(Kernel& kernel, const std::function<void(Access&)>& visit);
/// Every expression but the extents.
void for_each_expression(Kernel& kernel, const std::function<void(Expr&)>& visit);
/// What a heavy kernel reads apart from its body's loads: its operands, and the loads of its prologue.
std::vector<Access> operands_of(const Kernel& kernel);
std::vector<Access> loads_of(const Body& body);
/// Those of the stores, then those of the body's loads.
std::vector<Access> accesses_of(const Kernel& kernel);

Kernel substituted(Kernel kernel, const sym::Substitution& replacement);
/// The same kernel, with `axis` and the next exchanged.
Kernel with_axes_swapped(const Kernel& kernel, int axis);
/// A product's prologue as a kernel over the same axes, which stores nothing. It is the load of the left operand if
/// the product has none. The last instruction is its value.
Kernel prologue_of(const Kernel& product);
/// For each instruction, whether its value changes with any of these coordinates. A reduction's does not change with
/// the inner ones.
std::vector<bool> varies_with(const Kernel& kernel, std::span<const Expr> coordinates);
/// Gives its number, which is that of an equal one if the body has one.
int add_once(Body& body, const Instruction& instruction);
/// Of all its indices together.
int complexity_of(Kernel kernel);
/// Roughly the cycles that a body takes for one vector.
int cost_of(const Body& body);

/// Equal text means an equal kernel.
std::string to_string(const Kernel& kernel);

}  // namespace ferrule::lir
