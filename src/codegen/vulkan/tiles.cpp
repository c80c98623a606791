#include "codegen/vulkan/tiles.hpp"

#include <algorithm>

#include "base/lists.hpp"

namespace ferrule::vulkan {
namespace {

using spirv::Id, spirv::Op, spirv::Word;

constexpr int piece_bytes = 16;
constexpr int most_result_words = 4608;
// A long sum starts afresh after so many terms.
constexpr int terms_in_a_run = 512;

bool uses_matrices(const Tiling& tiling) { return is_half(tiling.element); }

/// An operand on its way from device memory, through registers, to a panel.
class Stage {
 public:
  Stage(Shader& shader, const Tiling& tiling, const TileOperand& operand, int lines, const Shared& memory)
      : shader_(shader),
        operand_(operand),
        memory_(memory),
        pitch_(tiling.pitch_of(operand.depth_is_outer ? lines : tiling.depth)),
        piece_words_(tiling.words_of(operand.piece)),
        pieces_in_row_((operand.depth_is_outer ? lines : tiling.depth) / operand.piece),
        pieces_(lines * tiling.depth / operand.piece),
        along_(shader.thread % pieces_in_row_) {}

  void fetch(const Value& first_term) {
    for (std::size_t round = 0; static_cast<int>(round) * shader_.threads < pieces_; ++round) {
      const Value row = convert(row_in(round), DType::i32);
      const Value along = convert(along_ * operand_.piece, DType::i32);
      const Values words =
          operand_.depth_is_outer ? operand_.fetch(along, row + first_term) : operand_.fetch(row, along + first_term);
      if (round == held_.size()) held_.push_back(variables(std::ssize(words), words.front()));
      set_all(held_[round], words);
    }
  }

  Panel store() const {
    for (std::size_t round = 0; const Variables& words : held_) {
      const Value place = row_in(round++) * pitch_ + along_ * piece_words_;
      shader_.when(pieces_ >= shader_.threads ? 1 : shader_.thread < pieces_,
                   [&] { memory_.store(place, operand_.decode(values_of(words))); });
    }
    return {memory_, pitch_, operand_.depth_is_outer};
  }

 private:
  Value row_in(std::size_t round) const {
    return shader_.thread % pieces_ / pieces_in_row_ + round * shader_.threads / pieces_in_row_;
  }

  Shader& shader_;
  const TileOperand& operand_;
  const Shared memory_;
  const int pitch_;
  const int piece_words_;
  const int pieces_in_row_;
  const int pieces_;
  const Value along_;
  std::vector<Variables> held_;
};

}  // namespace

DType Tiling::sum_type() const {
  if (element == DType::u8) return DType::i32;
  return element == DType::f64 ? element : DType::f32;
}

int Tiling::slice_rows() const {
  int count = rows;
  while (count * sum_pitch() > std::max(step_words(), most_result_words)) count /= 2;
  return count;
}

int Tiling::shared_words() const { return std::max(step_words(), slice_rows() * sum_pitch()); }

Int Tiling::step_cycles() const {
  constexpr Int shared_bytes_per_cycle = 36;
  const Int terms_per_cycle = uses_matrices(*this) ? 2330 : 384 / bytes_of(element);
  return Int{rows} * columns * depth / terms_per_cycle +
         bytes_of(element, (rows + columns) * depth) / shared_bytes_per_cycle;
}

Tiling tiling_for(const Target& target, DType stored, int rows, int columns, int least_depth) {
  const bool is_large = rows * columns > 64 * 64;
  const bool stays_as_it_is = !is_half(stored) || target.has_matrices_of(stored);
  const DType element = stays_as_it_is ? stored : DType::f32;
  const bool has_room = is_half(element) && target.shared_bytes() > least_shared_bytes;
  const int step_bytes = is_large && !has_room ? 64 : 128;
  Tiling tiling{element, rows, columns, std::max(step_bytes / bytes_of(element), least_depth),
                is_large ? max_threads : max_threads / 2};
  if (uses_matrices(tiling)) tiling.threads = std::max(tiling.threads, 4 * target.subgroup_size);
  return tiling;
}

Values shared_words_of(const Values& values, DType element) {
  if (!is_half(element)) return pack(values, element);
  Values words;
  for (std::size_t i = 0; i < values.size(); i += 2) words.push_back(pack_halves(values[i], values[i + 1], element));
  return words;
}

TileOperand plain_operand(const Tiling& tiling, DType stored, bool depth_is_outer, decltype(TileOperand::fetch) fetch) {
  const int piece = piece_bytes / bytes_of(stored);
  return {piece, depth_is_outer, std::move(fetch), [=](const Values& words) {
            return size_of(stored) == size_of(tiling.element) ? words
                                                              : pack(unpack(words, stored, piece), tiling.element);
          }};
}

TileProduct::TileProduct(Shader& shader, const Tiling& tiling, bool is_long)
    : shader_(shader),
      tiling_(tiling),
      memory_(shader.allocate_shared(tiling.shared_words(), Cell::vector)),
      unit_(uses_matrices(tiling) ? *shader.target.matrices : MatrixShape{1, 1, 1}) {
  const int team = uses_matrices(tiling) ? shader.target.subgroup_size : 1;
  // Each gets a share that is as square as can be. Those that the tile has no room for repeat the work of others.
  for (int members = shader.threads / team; members > 1; members /= 2) {
    const bool has_rows = 2 * grid_rows_ * unit_.rows <= tiling.slice_rows();
    const bool has_columns = 2 * grid_columns_ * unit_.columns <= tiling.columns;
    if (has_rows && (!has_columns || tiling.rows / grid_rows_ > tiling.columns / grid_columns_)) {
      grid_rows_ *= 2;
    } else if (has_columns) {
      grid_columns_ *= 2;
    }
  }
  turns_down_ = tiling.rows / (grid_rows_ * unit_.rows);
  turns_across_ = tiling.columns / (grid_columns_ * unit_.columns);
  first_row_ = shader.thread / team / grid_columns_ % grid_rows_ * unit_.rows;
  first_column_ = shader.thread / team % grid_columns_ * unit_.columns;
  const int count = turns_down_ * turns_across_;
  if (uses_matrices(tiling)) {
    shader.module.require(spirv::Capability::CooperativeMatrixKHR);
    if (tiling.element == DType::bf16) shader.module.require(spirv::Capability::BFloat16CooperativeMatrixKHR);
    while (std::ssize(matrices_) < count) matrices_.push_back(shader.local(matrix_type(spirv::matrix::Accumulator)));
    return;
  }
  sums_ = variables(count, shader.number(0, tiling.sum_type()));
  if (is_long && tiling.sum_type() == DType::f32) earlier_sums_ = variables(count, shader.number(0, DType::f32));
}

Id TileProduct::matrix_type(Word use) {
  const auto [rows, columns, depth] = unit_;
  return shader_.module.declare(
      Op::TypeCooperativeMatrixKHR,
      {shader_.type_of(use == spirv::matrix::Accumulator ? DType::f32 : tiling_.element),
       shader_.id_of(spirv::scope::Subgroup), shader_.id_of(use == spirv::matrix::B ? depth : rows),
       shader_.id_of(use == spirv::matrix::A ? depth : columns), shader_.id_of(use)});
}

void TileProduct::clear() {
  for (const Variable& sum : joined(sums_, earlier_sums_)) sum.set(0);
  for (const Id matrix : matrices_) {
    const Id zeros = shader_.module.declare(Op::ConstantComposite, {shader_.number(0, DType::f32).id},
                                            matrix_type(spirv::matrix::Accumulator));
    shader_.statement(Op::Store, {matrix, zeros});
  }
}

void TileProduct::multiply(const Value& first_term, const Value& end_term, const std::variant<TileOperand, Panel>& lhs,
                           const TileOperand& rhs) {
  clear();
  std::vector<Stage> stages;
  stages.emplace_back(shader_, tiling_, rhs, tiling_.columns, memory_);
  const auto* const staged_lhs = std::get_if<TileOperand>(&lhs);
  if (staged_lhs)
    stages.emplace_back(shader_, tiling_, *staged_lhs, tiling_.rows,
                        memory_.after(tiling_.panel_words(tiling_.columns)));
  const auto fetch = [&](const Value& term) {
    for (Stage& stage : stages) stage.fetch(term);
  };
  const bool has_one_step = !end_term.shader && end_term.number.integer <= tiling_.depth;
  const Value first = typed(shader_, first_term, DType::i32);
  fetch(first);
  shader_.loop(first, end_term, tiling_.depth, [&](const Value& term) {
    shader_.barrier();
    const Panel right = stages.front().store();
    const Panel left = staged_lhs ? stages.back().store() : std::get<Panel>(lhs);
    shader_.barrier();
    // Before the barrier, a compiler would move these loads above the stores, and so need other registers for them.
    if (!has_one_step) fetch(term + tiling_.depth);
    add_step(left, staged_lhs ? 0 : term, right);
    close_run(term + tiling_.depth);
  });
}

void TileProduct::close_run(const Value& end_term) {
  if (earlier_sums_.empty()) return;
  shader_.when((end_term & (terms_in_a_run - 1)) == 0, [&] {
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      earlier_sums_[i].set(earlier_sums_[i].get() + sums_[i].get());
      sums_[i].set(0);
    }
  });
}

void TileProduct::add_step(const Panel& lhs, const Value& first_term, const Panel& rhs) {
  if (uses_matrices(tiling_)) return add_matrix_step(lhs, first_term, rhs);
  add_plain_step(lhs, first_term, rhs);
}

// A cell is what one multiplication takes: a float, or four bytes.
void TileProduct::add_plain_step(const Panel& lhs, const Value& first_term, const Panel& rhs) {
  const bool has_bytes = tiling_.element == DType::u8;
  const DType cell = has_bytes ? DType::u32 : tiling_.element;
  const int words = words_in(cell);
  const int run = vector_words / words;
  const auto load_run = [&](const Panel& panel, const Value& line, const Value& first_cell) {
    if (!panel.depth_is_outer)
      return unpack(panel.memory.load_words(line * panel.pitch + first_cell * words, vector_words), cell, run);
    const Value start = first_cell * panel.pitch + line * words;
    Values cells;
    for (int i = 0; i < run; ++i) cells.push_back(panel.memory.after(i * panel.pitch).load(start, cell));
    return cells;
  };
  shader_.loop(0, tiling_.words_of(tiling_.depth) / words, run, [&](const Value& first_cell) {
    std::vector<Values> rows;
    for (int i = 0; i < turns_down_; ++i)
      rows.push_back(load_run(lhs, first_row_ + i * grid_rows_, first_cell + first_term));
    for (int j = 0; j < turns_across_; ++j) {
      const Values column = load_run(rhs, first_column_ + j * grid_columns_, first_cell);
      for (int i = 0; i < turns_down_; ++i) {
        const Variable& sum = sums_[i * turns_across_ + j];
        Value total = sum.get();
        for (int k = 0; k < run; ++k)
          total = has_bytes ? total + dot_of_bytes(column[k], rows[i][k]) : multiply_add(rows[i][k], column[k], total);
        sum.set(total);
      }
    }
  });
}

Id TileProduct::load_matrix(Word use, const Panel& panel, const Value& line, const Value& term) {
  const Value start = panel.depth_is_outer ? term * panel.pitch + line / 2 : line * panel.pitch + term / 2;
  const bool is_row_major = (use == spirv::matrix::A) != panel.depth_is_outer;
  const Id layout = shader_.id_of(is_row_major ? spirv::matrix::RowMajor : spirv::matrix::ColumnMajor);
  return shader_.emit(
      Op::CooperativeMatrixLoadKHR, matrix_type(use),
      joined({panel.memory.cell_pointer(start), layout, shader_.id_of(panel.pitch / panel.memory.cell_words())},
             shader_.shared_access(false)));
}

void TileProduct::add_matrix_step(const Panel& lhs, const Value& first_term, const Panel& rhs) {
  const Id sum_type = matrix_type(spirv::matrix::Accumulator);
  shader_.loop(
      shader_.number(0, DType::u32), tiling_.depth, unit_.depth,
      [&](const Value& term) {
        std::vector<Id> rows;
        for (int i = 0; i < turns_down_; ++i)
          rows.push_back(
              load_matrix(spirv::matrix::A, lhs, first_row_ + i * grid_rows_ * unit_.rows, term + first_term));
        for (int j = 0; j < turns_across_; ++j) {
          const Id column = load_matrix(spirv::matrix::B, rhs, first_column_ + j * grid_columns_ * unit_.columns, term);
          for (int i = 0; i < turns_down_; ++i) {
            const Id sum = matrices_[i * turns_across_ + j];
            const Id old = shader_.emit(Op::Load, sum_type, {sum});
            shader_.statement(Op::Store,
                              {sum, shader_.emit(Op::CooperativeMatrixMulAddKHR, sum_type, {rows[i], column, old})});
          }
        }
      },
      Unrolling::allowed);
}

void TileProduct::store_sums(int turn, const Value& row_in_slice) {
  for (int j = 0; j < turns_across_; ++j) {
    const int number = turn * turns_across_ + j;
    const Value column = first_column_ + j * grid_columns_ * unit_.columns;
    const Value place = row_in_slice * tiling_.sum_pitch() + column * words_in(tiling_.sum_type());
    if (!uses_matrices(tiling_)) {
      memory_.store(place,
                    earlier_sums_.empty() ? sums_[number].get() : earlier_sums_[number].get() + sums_[number].get());
      continue;
    }
    const Id sums = shader_.emit(Op::Load, matrix_type(spirv::matrix::Accumulator), {matrices_[number]});
    shader_.statement(Op::CooperativeMatrixStoreKHR,
                      joined({memory_.cell_pointer(place), sums, shader_.id_of(spirv::matrix::RowMajor),
                              shader_.id_of(tiling_.sum_pitch() / memory_.cell_words())},
                             shader_.shared_access(true)));
  }
}

void TileProduct::publish(const Value& slice) {
  const int turn_rows = grid_rows_ * unit_.rows;
  const int turns_in_slice = tiling_.slice_rows() / turn_rows;
  shader_.barrier();
  for (int first = 0; first < turns_down_; first += turns_in_slice) {
    shader_.when(turns_in_slice == turns_down_ ? 1 : slice == first / turns_in_slice, [&] {
      for (int i = 0; i < turns_in_slice; ++i) store_sums(first + i, first_row_ + i * turn_rows);
    });
  }
  shader_.barrier();
}

Values TileProduct::sums_at(const Value& row_in_slice, const Value& column, int count) const {
  const DType type = tiling_.sum_type();
  const Value place = row_in_slice * tiling_.sum_pitch() + column * words_in(type);
  return unpack(memory_.load_words(place, count * words_in(type)), type, count);
}

}  // namespace ferrule::vulkan
