#include "ops/algorithms.hpp"

#include <algorithm>
#include <bit>

#include "ops/forest.hpp"
#include "ops/rules.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::ir {
namespace {

// A butterfly of a prime radix takes quadratic time, and all its points must stay in registers.
constexpr std::array<Int, 6> odd_radices{3, 5, 7, 11, 13, 17};

void expect_rows(const Node& node, int rank, const std::vector<DType>& dtypes) {
  expect_operands(node, dtypes.size());
  if (node.input(0)->rank() != rank) fail("{} takes {} axes, not {}", node.op->name, rank, node.input(0)->rank());
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    const Type wanted{dtypes[i], node.input(0)->shape()};
    if (node.input(i)->type != wanted)
      fail("operand {} of {} must be {}, not {}", i, node.op->name, to_string(wanted), to_string(node.input(i)->type));
  }
}

Expr size_named(const Node& node, std::string_view name) {
  const auto& size = node.get<Exprs>(name);
  if (size.size() != 1) fail("'{}' of {} must be one size", name, node.op->name);
  return size.front();
}

Type infer_sort_runs(const Node& node) {
  expect_rows(node, 2, {DType::i64});
  const Exprs sizes = sizes_of_algorithm(node);
  if (sizes.front().divisor() % run_alignment != 0)
    fail("a run of {} words is not a multiple of {}", sizes.front(), run_alignment);
  return {DType::i64, {node.input(0)->extent(0), sizes.back()}};
}

Type infer_merge_runs(const Node& node) {
  expect_rows(node, 2, {DType::i64, DType::i64});
  return node.input(0)->type;
}

Type infer_pack_flags(const Node& node) {
  expect_rows(node, 1, {DType::boolean});
  return {DType::u32, {sym::floor_div(node.input(0)->extent(0), flag_block) + 1, flag_words + 1}};
}

Type infer_flag_offsets(const Node& node) {
  expect_rows(node, 2, {DType::u32, DType::i64});
  if (node.input(0)->extent(1) != flag_words) fail("a block of flags has {} words", flag_words);
  return {DType::i64, sizes_of_algorithm(node)};
}

Type infer_suppress(const Node& node) {
  expect_rows(node, 3, {DType::f32, DType::f32, DType::f32, DType::f32, DType::i64, DType::i64, DType::f32});
  return {DType::i64, node.input(0)->shape()};
}

Type infer_fft(const Node& node) {
  const DType dtype = real_type_for(node.input(0)->dtype());
  expect_rows(node, 3, std::vector(std::clamp<std::size_t>(node.inputs.size(), 4, 5), dtype));
  const Shape& signal = node.input(0)->shape();
  if (signal[2].constant() && !radices_of(*signal[2].constant())) fail("no fft has {} points", signal[2]);
  axis_count(node, "inverse", 1);
  const auto layout = static_cast<FftLayout>(axis_count(node, "layout", static_cast<int>(FftLayout::power)));
  const Expr each_bin = layout == FftLayout::power ? sym::ceil_div(signal[1], summed_rows) : signal[1] * 2;
  const auto& shape = node.get<Exprs>("shape");
  if (sym::product(shape) != signal[0] * each_bin * size_named(node, "bins"))
    fail("the fft of {} does not fill {}", signal, shape);
  return {dtype, shape};
}

}  // namespace

const Op op::sort_runs{"sort_runs", infer_sort_runs};
const Op op::merge_runs{"merge_runs", infer_merge_runs};
const Op op::pack_flags{"pack_flags", infer_pack_flags};
const Op op::flag_offsets{"flag_offsets", infer_flag_offsets};
const Op op::suppress{"suppress", infer_suppress};
const Op op::fft{"fft", infer_fft};

bool is_algorithm(const Node& node) {
  constexpr std::array all{&op::sort_runs, &op::merge_runs, &op::pack_flags, &op::flag_offsets,
                           &op::suppress,  &op::fft,        &op::forest};
  return std::ranges::count(all, node.op) > 0;
}

Exprs sizes_of_algorithm(const Node& node) {
  if (node.is(op::sort_runs)) return {size_named(node, "run"), size_named(node, "kept"), size_named(node, "length")};
  if (node.is(op::forest)) return sizes_of_forest(node);
  if (node.is(op::flag_offsets)) return {size_named(node, "length")};
  return node.is(op::fft) ? Exprs{size_named(node, "bins")} : Exprs{};
}

std::optional<Ints> radices_of(Int length) {
  if (length < 1) return std::nullopt;
  Ints radices;
  // With the odd ones first, the middle bin is only sums and differences, as the first is.
  for (const Int radix : odd_radices) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  }
  for (int twos = std::countr_zero(static_cast<std::uint64_t>(length)); twos > 0;) {
    // Two passes of radix 4 multiply less than one of 8 and one of 2.
    const int taken = twos == 4 ? 2 : std::min(twos, 3);
    radices.push_back(Int{1} << taken);
    length >>= taken;
    twos -= taken;
  }
  return length == 1 ? std::optional(radices) : std::nullopt;
}

Expr doubled_until(Int least, Expr size, Int most) {
  Expr result = least;
  for (Int power = least; power < most; power *= 2)
    result = sym::max(result, sym::clamp(size - power, 0, 1) * (2 * power));
  return result;
}

}  // namespace ferrule::ir
