#include "codegen/cpu/tile.hpp"

namespace ferrule::cpu {

namespace {

Operand pairs_summed(Function& f, const Operand& left, const Operand& right) {
  const Operand wide = f.convert("sext", left, "i32");
  const Operand products = f.mul(wide, f.convert("sext", right, "i32"));
  std::array<std::vector<int>, 2> lanes;
  for (int lane = 0; lane < products.type.lanes; ++lane) lanes.at(lane % 2).push_back(lane);
  const Operand even = f.shuffle(products, products, lanes[0]);
  return f.add(even, f.shuffle(products, products, lanes[1]));
}

}  // namespace

Tile::Tile(Function& f, DType lhs, int rows, int vectors) : f_(f), lhs_(lhs), rows_(rows), vectors_(vectors) {
  const Type type = sum_type(lhs).times(lanes_of(lhs, f.target));
  for (int i = 0; i < rows * vectors; ++i) sums_.push_back(f.variable({type, "zeroinitializer"}));
}

Operand Tile::multiply_add(const Operand& left, const Operand& right, const Operand& sum) {
  const int bits = f_.target.lanes * 32;
  const auto halves = [&](const Operand& words, std::string_view element) {
    return f_.reinterpret(words, {element, bits / 16});
  };
  const auto add_pairs = [&](const Operand& a, const Operand& b) {
    const char* name = bits == 512 ? "llvm.x86.avx512.pmaddw.d.512" : "llvm.x86.avx2.pmadd.wd";
    return f_.pinned(f_.add(sum, f_.call(name, sum.type, {a, b})));
  };
  switch (lhs_) {
    case DType::bf16:
      return f_.call("llvm.x86.avx512bf16.dpbf16ps.512", sum.type,
                     {sum, halves(left, "bfloat"), halves(right, "bfloat")});
    case DType::u8: {
      if (f_.target.has_byte_dot)
        return f_.call(fmt::format("llvm.x86.avx512.vpdpbusd.{}", bits), sum.type, {sum, left, right});
      const Type bytes = i8.times(bits / 8);
      const Operand pairs = f_.call(bits == 512 ? "llvm.x86.avx512.pmaddubs.w.512" : "llvm.x86.avx2.pmadd.ub.sw",
                                    {"i16", bits / 16}, {f_.reinterpret(left, bytes), f_.reinterpret(right, bytes)});
      return add_pairs(pairs, integer(1, pairs.type));
    }
    case DType::i16:
      if (!f_.target.is_x86()) return f_.add(sum, pairs_summed(f_, halves(left, "i16"), halves(right, "i16")));
      return add_pairs(halves(left, "i16"), halves(right, "i16"));
    default: return f_.fma(left, right, sum);
  }
}

void Tile::accumulate(const Source& word_of_row, const Source& vector_of_column) {
  Operands columns;
  for (int column = 0; column < vectors_; ++column) columns.push_back(vector_of_column(column));
  for (int row = 0; row < rows_; ++row) {
    const Operand word = f_.splat(word_of_row(row), lanes_of(lhs_, f_.target));
    for (int column = 0; column < vectors_; ++column) {
      const Variable& sum = sums_[row * vectors_ + column];
      f_.set(sum, multiply_add(word, columns[column], f_.get(sum)));
    }
  }
}

void Tile::load(const Operand& from) {
  for (std::size_t i = 0; i < sums_.size(); ++i) f_.set(sums_[i], f_.load(sums_[i].type, place(from, i)));
}

void Tile::store(const Operand& to) {
  for (std::size_t i = 0; i < sums_.size(); ++i) f_.store(f_.get(sums_[i]), place(to, i));
}

void Tile::add_to(const Operand& totals) {
  for (std::size_t i = 0; i < sums_.size(); ++i)
    f_.store(f_.binary("fadd", f_.load(sums_[i].type, place(totals, i)), f_.get(sums_[i])), place(totals, i));
}

void Tile::clear_wide(const Operand& totals) {
  for (std::size_t i = 0; i < sums_.size(); ++i) f_.store(real(0, wide()), wide_place(totals, i));
}

void Tile::move_to_wide(const Operand& totals) {
  for (std::size_t i = 0; i < sums_.size(); ++i) {
    const Operand at = wide_place(totals, i);
    f_.store(f_.binary("fadd", f_.load(wide(), at), f_.convert("fpext", f_.get(sums_[i]), wide().element)), at);
    f_.set(sums_[i], real(0));
  }
}

void Tile::load_wide(const Operand& totals) {
  for (std::size_t i = 0; i < sums_.size(); ++i)
    f_.set(sums_[i], f_.convert("fptrunc", f_.load(wide(), wide_place(totals, i)), f32.element));
}

}  // namespace ferrule::cpu
