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
// A thread reads so many words of each line at once.
constexpr int run_words = 4;

bool uses_matrices(const Tiling& tiling) { return tiling.element == DType::f16; }

/// An operand on its way from device memory, through registers, to a panel.
class Stage {
 public:
  Stage(Shader& shader, const Tiling& tiling, const TileOperand& operand, int lines, const Shared& memory)
      : panel{memory, tiling.pitch_of(operand.depth_is_outer ? lines : tiling.depth), operand.depth_is_outer},
        shader_(shader),
        operand_(operand),
        piece_words_(tiling.words_of(operand.piece)),
        pieces_in_row_((operand.depth_is_outer ? lines : tiling.depth) / operand.piece),
        pieces_(lines * tiling.depth / operand.piece) {}

  void fetch(const Value& first_term) {
    for (std::size_t round = 0; static_cast<int>(round) * shader_.threads < pieces_; ++round) {
      const Value number = piece_in(round) % pieces_;
      const Value row = convert(number / pieces_in_row_, DType::i32);
      const Value along = convert(number % pieces_in_row_ * operand_.piece, DType::i32);
      const Values words =
          operand_.depth_is_outer ? operand_.fetch(along, row + first_term) : operand_.fetch(row, along + first_term);
      if (round == held_.size()) held_.push_back(variables(std::ssize(words), words.front()));
      for (std::size_t i = 0; i < words.size(); ++i) held_[round][i].set(words[i]);
    }
  }

  void store() const {
    for (std::size_t round = 0; round < held_.size(); ++round) {
      const Value number = piece_in(round);
      shader_.when(pieces_ >= shader_.threads ? 1 : number < pieces_, [&] {
        panel.memory.store(number / pieces_in_row_ * panel.pitch + number % pieces_in_row_ * piece_words_,
                           operand_.decode(values_of(held_[round])));
      });
    }
  }

  const Panel panel;

 private:
  Value piece_in(std::size_t round) const { return shader_.thread + round * shader_.threads; }

  Shader& shader_;
  const TileOperand& operand_;
  const int piece_words_;
  const int pieces_in_row_;
  const int pieces_;
  std::vector<Variables> held_;
};

}  // namespace

DType Tiling::sum_type() const {
  if (element == DType::u8) return DType::i32;
  return element == DType::f64 ? element : DType::f32;
}

int Tiling::slice_rows() const {
  int count = rows;
  while (count * (columns + 4) * words_in(sum_type()) > most_result_words) count /= 2;
  return count;
}

int Tiling::shared_words() const {
  return std::max(panel_words(rows) + panel_words(columns), slice_rows() * (columns + 4) * words_in(sum_type()));
}

Int Tiling::step_cycles() const {
  constexpr Int shared_bytes_per_cycle = 32;
  const Int terms_per_cycle = uses_matrices(*this) ? 1024 : 384 / bytes_of(element);
  return Int{rows} * columns * depth / terms_per_cycle +
         bytes_of(element, (rows + columns) * depth) / shared_bytes_per_cycle;
}

Tiling tiling_for(const Target& target, DType stored, int rows, int columns, int least_depth) {
  const bool is_large = rows * columns > 64 * 64;
  const bool stays_as_it_is = !is_half(stored) || (stored == DType::f16 && target.matrices);
  const DType element = stays_as_it_is ? stored : DType::f32;
  const int step_bytes = is_large ? 64 : 128;
  Tiling tiling{element, rows, columns, std::max(step_bytes / bytes_of(element), least_depth),
                is_large ? max_threads : max_threads / 2};
  if (uses_matrices(tiling)) tiling.threads = std::max(tiling.threads, 4 * target.subgroup_size);
  return tiling;
}

Values shared_words_of(const Values& values, DType element) {
  if (element != DType::f16) return pack(values, element);
  Values words;
  for (std::size_t i = 0; i < values.size(); i += 2) words.push_back(pack_halves(values[i], values[i + 1]));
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
      memory_(shader.allocate_shared(tiling.shared_words())),
      unit_(uses_matrices(tiling) ? *shader.target.matrices : MatrixShape{1, 1, 1}) {
  constexpr int threads_across = 16;
  const int team = uses_matrices(tiling) ? shader.target.subgroup_size : 1;
  const int members = shader.threads / team;
  grid_columns_ = uses_matrices(tiling) ? std::min(members / 2, tiling.columns / unit_.columns) : threads_across;
  // Subgroups that the tile has no room for repeat the work of others.
  grid_rows_ = std::min(members / grid_columns_, tiling.slice_rows() / unit_.rows);
  turns_down_ = tiling.rows / (grid_rows_ * unit_.rows);
  turns_across_ = tiling.columns / (grid_columns_ * unit_.columns);
  first_row_ = shader.thread / team / grid_columns_ % grid_rows_ * unit_.rows;
  first_column_ = shader.thread / team % grid_columns_ * unit_.columns;
  const int count = turns_down_ * turns_across_;
  if (uses_matrices(tiling)) {
    shader.module.require(spirv::Capability::CooperativeMatrixKHR);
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
      {shader_.type_of(use == spirv::matrix::Accumulator ? DType::f32 : DType::f16),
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

void TileProduct::multiply(const Value& depth, const std::variant<TileOperand, Panel>& lhs, const TileOperand& rhs) {
  clear();
  std::vector<Stage> stages;
  stages.emplace_back(shader_, tiling_, rhs, tiling_.columns, memory_);
  const auto* const staged_lhs = std::get_if<TileOperand>(&lhs);
  if (staged_lhs)
    stages.emplace_back(shader_, tiling_, *staged_lhs, tiling_.rows,
                        memory_.after(tiling_.panel_words(tiling_.columns)));
  for (Stage& stage : stages) stage.fetch(0);
  shader_.loop(0, depth, tiling_.depth, [&](const Value& first) {
    shader_.barrier();
    for (const Stage& stage : stages) stage.store();
    shader_.barrier();
    const Value next = first + tiling_.depth;
    if (depth.shader || depth.number.integer > tiling_.depth) {
      for (Stage& stage : stages) stage.fetch(next);
    }
    add_step(staged_lhs ? stages.back().panel : std::get<Panel>(lhs), staged_lhs ? 0 : first, stages.front().panel);
    if (earlier_sums_.empty()) return;
    shader_.when((next & (terms_in_a_run - 1)) == 0, [&] {
      for (std::size_t i = 0; i < sums_.size(); ++i) {
        earlier_sums_[i].set(earlier_sums_[i].get() + sums_[i].get());
        sums_[i].set(0);
      }
    });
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
  const int run = run_words / words;
  const auto load_run = [&](const Panel& panel, const Value& line, const Value& first_cell) {
    const Value start =
        panel.depth_is_outer ? first_cell * panel.pitch + line * words : line * panel.pitch + first_cell * words;
    Values cells;
    for (int i = 0; i < run; ++i)
      cells.push_back(panel.memory.after(i * (panel.depth_is_outer ? panel.pitch : words)).load(start, cell));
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
      joined({panel.memory.pointer(start), layout, shader_.id_of(panel.pitch)}, shader_.shared_access(false)));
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

int TileProduct::result_pitch() const { return (tiling_.columns + 4) * words_in(tiling_.sum_type()); }

void TileProduct::store_sums(int turn, const Value& row_in_slice) {
  for (int j = 0; j < turns_across_; ++j) {
    const int number = turn * turns_across_ + j;
    const Value column = first_column_ + j * grid_columns_ * unit_.columns;
    const Value place = row_in_slice * result_pitch() + column * words_in(tiling_.sum_type());
    if (!uses_matrices(tiling_)) {
      memory_.store(place,
                    earlier_sums_.empty() ? sums_[number].get() : earlier_sums_[number].get() + sums_[number].get());
      continue;
    }
    const Id sums = shader_.emit(Op::Load, matrix_type(spirv::matrix::Accumulator), {matrices_[number]});
    shader_.statement(
        Op::CooperativeMatrixStoreKHR,
        joined({memory_.pointer(place), sums, shader_.id_of(spirv::matrix::RowMajor), shader_.id_of(result_pitch())},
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

Value TileProduct::sum_at(const Value& row_in_slice, const Value& column) const {
  return memory_.load(row_in_slice * result_pitch() + column * words_in(tiling_.sum_type()), tiling_.sum_type());
}

}  // namespace ferrule::vulkan
