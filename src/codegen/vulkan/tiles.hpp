// One workgroup's tile of a matrix product, which products and attention both are made of.
//
// Each step copies a slice of both operands along the depth to shared memory. Meanwhile the next slice is on its way
// into registers. Subgroups multiply the slices as cooperative matrices, or else each thread keeps a register tile.
// The sums leave through shared memory, since a cooperative matrix does not say which thread holds which element.
#pragma once

#include "codegen/vulkan/elements.hpp"

namespace ferrule::vulkan {

struct Tiling {
  /// What shared memory holds: f16 or bf16 for cooperative matrices, f32, f64, or u8 for unsigned bytes times signed
  /// ones.
  DType element;
  int rows;
  int columns;
  int depth;  ///< Of a step.
  int threads;

  DType sum_type() const;
  /// Of `count` elements in shared memory.
  int words_of(int count) const { return bytes_of(element, count) / 4; }
  /// Of a row of `count` elements. The padding spreads neighbouring rows over the banks.
  int pitch_of(int count) const { return words_of(count) + vector_words; }
  int panel_words(int lines) const { return std::max(lines * pitch_of(depth), depth * pitch_of(lines)); }
  int step_words() const { return panel_words(rows) + panel_words(columns); }
  /// Of a row of sums in shared memory.
  int sum_pitch() const { return (columns + vector_words) * words_in(sum_type()); }
  /// The sums leave so many rows at a time.
  int slice_rows() const;
  int shared_words() const;
  /// An estimate, of one step.
  Int step_cycles() const;
  std::string name() const { return fmt::format("{}x{}", rows, columns); }
};

/// For operands that are stored in this type. A step has at least `least_depth` terms.
Tiling tiling_for(const Target& target, DType stored, int rows, int columns, int least_depth = 1);

/// The lines of one operand in shared memory: rows of the left, or columns of the right.
struct Panel {
  Shared memory;
  int pitch;
  bool depth_is_outer = false;
};

/// An operand in device memory. It is read in pieces, which run along the depth, or along the lines if the depth is
/// outer.
struct TileOperand {
  int piece;
  bool depth_is_outer = false;
  /// Loads the piece that starts at a line of the tile and a term. Past the depth it must give zeros.
  std::function<Values(const Value& line, const Value& term)> fetch;
  /// Makes the words that shared memory holds of what was loaded.
  std::function<Values(const Values&)> decode;
};

/// f32 values as the words of this element type.
Values shared_words_of(const Values& values, DType element);
/// An operand whose pieces are 16 bytes of `stored` elements.
TileOperand plain_operand(const Tiling& tiling, DType stored, bool depth_is_outer, decltype(TileOperand::fetch) fetch);

class TileProduct {
 public:
  /// With `is_long`, plain sums are taken in two levels, so that none has too many terms.
  TileProduct(Shader& shader, const Tiling& tiling, bool is_long = false);

  /// Sets the sums to the product of two operands, over some of their terms. The first starts a step.
  void multiply(const Value& first_term, const Value& end_term, const std::variant<TileOperand, Panel>& lhs,
                const TileOperand& rhs);
  /// Adds one step of panels that are in shared memory.
  void add_step(const Panel& lhs, const Value& first_term, const Panel& rhs);
  void clear();

  /// Lets every thread read a slice of the sums, until the next call of this or of `multiply`.
  void publish(const Value& slice);
  /// `count` divides the column.
  Values sums_at(const Value& row_in_slice, const Value& column, int count) const;

 private:
  void add_plain_step(const Panel& lhs, const Value& first_term, const Panel& rhs);
  void add_matrix_step(const Panel& lhs, const Value& first_term, const Panel& rhs);
  spirv::Id matrix_type(spirv::Word use);
  spirv::Id load_matrix(spirv::Word use, const Panel& panel, const Value& line, const Value& term);
  void store_sums(int turn, const Value& row_in_slice);
  void close_run(const Value& end_term);

  Shader& shader_;
  const Tiling tiling_;
  const Shared memory_;
  /// What one thread, or one subgroup, multiplies at once.
  const MatrixShape unit_;
  // The threads or subgroups form a grid, which covers the tile in several turns along each side.
  int grid_rows_ = 1;
  int grid_columns_ = 1;
  int turns_down_;
  int turns_across_;
  Value first_row_;
  Value first_column_;
  Variables sums_;
  Variables earlier_sums_;
  std::vector<spirv::Id> matrices_;
};

}  // namespace ferrule::vulkan
