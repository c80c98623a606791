#include "codegen/cpu/matrix_unit.hpp"

#include <fmt/ranges.h>

#include <array>

namespace ferrule::cpu {
namespace {

constexpr int register_rows = 16;
constexpr int register_row_bytes = 64;
// Registers 0 to 3 hold the sums.
constexpr int first_left = 4;
constexpr int first_right = 6;

void instruction(Function& f, const char* name, const std::vector<int>& registers, const Operands& rest = {}) {
  Operands operands;
  for (const int number : registers) operands.push_back(integer(number, i8));
  operands.insert(operands.end(), rest.begin(), rest.end());
  f.call(fmt::format("llvm.x86.{}", name), {"void"}, operands);
}

}  // namespace

void MatrixUnit::use(Function& f, const std::function<void()>& body) {
  std::array<int, 64> configuration{1};
  for (int number = 0; number < 8; ++number) {
    configuration.at(16 + 2 * number) = register_row_bytes;
    configuration.at(48 + number) = register_rows;
  }
  instruction(f, "ldtilecfg", {},
              {f.global({i8.times(64), fmt::format("<i8 {}>", fmt::join(configuration, ", i8 "))})});
  body();
  instruction(f, "tilerelease", {});
}

void MatrixUnit::multiply(Function& f, const Product& product) {
  constexpr int panel_stride = side * 4;
  const auto multiply_halves = [&](int halves) {
    for (int sums = 0; sums < 2 * halves; ++sums) instruction(f, "tilezero", {sums});
    f.loop(0, product.words, step, [&](const Operand& word) {
      const Operand left = f.address(product.rows, i32, word);
      const Operand right = f.address(product.panel, i8, f.mul(word, panel_stride));
      for (int row = 0; row < halves; ++row) {
        const Operand from = f.address(left, i8, f.mul(product.stride, row * register_rows));
        instruction(f, "tileloadd64", {first_left + row}, {from, product.stride});
        for (int column = 0; column < 2; ++column) {
          if (row == 0)
            instruction(f, product.panel_is_large ? "tileloaddt164" : "tileloadd64", {first_right + column},
                        {f.address(right, i8, column * register_row_bytes), panel_stride});
          instruction(f, product.lhs == DType::bf16 ? "tdpbf16ps" : "tdpbusd",
                      {2 * row + column, first_left + row, first_right + column});
        }
      }
      if (product.each_step) product.each_step();
    });
    for (int sums = 0; sums < 2 * halves; ++sums) {
      const int offset = sums / 2 * register_rows * panel_stride + sums % 2 * register_row_bytes;
      instruction(f, "tilestored64", {sums}, {f.address(product.sums, i8, offset), panel_stride});
    }
  };
  f.when(f.less(register_rows, product.row_count), [&] { multiply_halves(2); }, [&] { multiply_halves(1); });
}

}  // namespace ferrule::cpu
