// LIR: what a kernel computes, as axes and a scalar body. How it loops is each back end's own affair.
#pragma once

#include <functional>
#include <memory>

#include "base/block_format.hpp"
#include "base/scalar.hpp"
#include "ops/primitives.hpp"

namespace ferrule::lir {

/// An element of one of the kernel's buffers. Where a guard is negative there is no such element.
struct Access {
  int buffer = -1;
  Expr offset;
  Exprs guards;

  bool operator==(const Access&) const = default;
};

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
    reduce,    ///< `op` of the operand over the inner axes.
    scan,      ///< The same, up to and including this position.
    product,   ///< What the heavy op computed. In attention, its operand is the logit.
    score,     ///< One query times one key, which are the streams `site` and the next.
  };
  Kind kind;
  DType dtype;
  Scalar op = Scalar::cast;
  std::vector<int> operands;
  Access access;
  Number number;
  int site = 0;

  /// The operands, and the checks whose variables it uses.
  std::vector<int> dependencies() const;
};

struct Store {
  Access access;
  int value = 0;
  /// A boolean instruction. Where it is false, nothing is stored.
  std::optional<int> condition;
  /// Combines with what is there. Several positions may then hit one element.
  std::optional<Scalar> combine;

  std::vector<int> dependencies() const;
};

struct Region;

struct Kernel {
  enum class Kind : std::uint8_t {
    loop,       ///< No inner axes.
    row,        ///< Reductions or a scan over the inner axes.
    contract,   ///< Axes are [batch, rows, columns | depth...], and `streams` are the left and right operands.
    attention,  ///< Axes are [batch, queries, value width | keys, key width], and `streams` are q, k and v.
                ///< A gradient may have a second pair of q and k after those, and their width as a last axis.
    winograd,   ///< Axes are [batch, height, width, outputs | tile rows, tile columns, side, side, channels].
                ///< `streams` are the tiles, the transformed kernels and the plain ones.
  };
  Kind kind = Kind::loop;
  Exprs extents;
  int outer_axes = 0;  ///< The first so many are independent of each other.
  std::vector<DType> buffers;
  std::vector<Int> constant_bytes;  ///< For each buffer: its size if it never changes, and otherwise 0.
  std::vector<Access> streams;
  std::vector<Instruction> body;
  Store store;
  ir::Zeroing zeroing = ir::Zeroing::none;
  ir::Weighing weighing = ir::Weighing::softmax;
  /// For a product whose operands are contiguous along its rows and its columns, and not along its depth.
  bool depth_is_outer = false;
  /// For a product whose right operand is quantized. Its stream then gives only where the panels start.
  std::optional<BlockLayout> blocks;
  bool rounds_rows = false;  ///< To 8 bits, if that is faster.
  /// A product with a third stream multiplies its rows by that, after an RMS norm if this is set, or else after SiLU.
  std::optional<double> norm_epsilon;
  int symbols = 0;  ///< It uses `parameter(0)` and so on.
  /// The same work as a fixed encoding, if it has one.
  std::shared_ptr<const Region> region;

  int axes() const { return static_cast<int>(extents.size()); }
  Expr coordinate(int axis) const { return sym::coordinate(axis, extents[axis]); }
  /// The first instruction of a kind, or the size of the body.
  int find(Instruction::Kind wanted) const;
  bool has(Instruction::Kind wanted) const { return find(wanted) < std::ssize(body); }
  /// The logit in attention.
  int logit() const { return body.at(find(Instruction::Kind::product)).operands.at(0); }
};

std::string_view name_of(Kernel::Kind kind);
using ferrule::name_of;

/// The symbol that stands for a kernel's `number`th size argument.
Expr parameter(int number);
int parameter_number(const sym::Atom& symbol);

/// Every expression but the extents.
void for_each_expression(Kernel& kernel, const std::function<void(Expr&)>& visit);
Kernel substituted(Kernel kernel, const sym::Substitution& replacement);
/// The same kernel, with `axis` and the next exchanged.
Kernel with_axes_swapped(const Kernel& kernel, int axis);
/// The store's access and those of the loads.
std::vector<Access> accesses_of(const Kernel& kernel);
/// For each instruction, whether its value changes with any of these coordinates. A reduction's does not change with
/// the inner ones.
std::vector<bool> varies_with(const Kernel& kernel, std::span<const Expr> coordinates);

/// Equal text means an equal kernel.
std::string to_string(const Kernel& kernel);

}  // namespace ferrule::lir
