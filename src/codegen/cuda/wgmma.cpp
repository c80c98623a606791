#include "codegen/cuda/wgmma.hpp"

#include <fmt/ranges.h>

namespace ferrule::cuda {
namespace {

/// The depth, the type of the sums, and those of the operands.
std::string shape_and_types(DType element) {
  switch (element) {
    case DType::u8: return "k32.s32.u8.s8";
    case DType::f8e4m3: return "k32.f32.e4m3.e4m3";
    case DType::f32: return "k8.f32.tf32.tf32";
    default: return fmt::format("k16.f32.{0}.{0}", name_of(element));
  }
}

}  // namespace

void print_wgmma(Code& code, std::string_view name, const Wgmma& wgmma) {
  const int count = wgmma.columns / 2;
  const bool is_integer = wgmma.element == DType::u8;
  std::vector<std::string> registers;
  std::vector<std::string> sums;
  for (int i = 0; i < count; ++i) {
    registers.push_back(fmt::format("%{}", i));
    sums.push_back(fmt::format("\"+{}\"(sums[{}])", is_integer ? 'r' : 'f', i));
  }
  // Whether each operand is negated, and then whether it is transposed.
  std::string modifiers = is_integer ? "" : ", 1, 1";
  if (is_half(wgmma.element) && !wgmma.lhs_is_in_registers)
    modifiers += fmt::format(", {:d}", wgmma.lhs_depth_is_outer);
  if (is_half(wgmma.element)) modifiers += fmt::format(", {:d}", wgmma.rhs_depth_is_outer);
  const std::string lhs = wgmma.lhs_is_in_registers
                              ? fmt::format("{{%{}, %{}, %{}, %{}}}", count + 2, count + 3, count + 4, count + 5)
                              : fmt::format("%{}", count + 2);
  code.line("static DEVICE void {}({}* sums, {} a, u64 b, bool adds) {{", name, is_integer ? "i32" : "f32",
            wgmma.lhs_is_in_registers ? "const u32*" : "u64");
  code.line(R"(asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{}, 0;")", count);
  code.line(R"(  "wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, {}, %{}, adds{}; }}")", wgmma.columns,
            shape_and_types(wgmma.element), fmt::join(registers, ", "), lhs, count + 1, modifiers);
  code.line(R"(  : {} : "r"(int(adds)), "l"(b), {});)", fmt::join(sums, ", "),
            wgmma.lhs_is_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
  code.add("}");
}

}  // namespace ferrule::cuda
