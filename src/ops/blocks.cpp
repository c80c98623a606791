#include "ops/blocks.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/block_quantizer.hpp"
#include "base/memory.hpp"
#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

constexpr Int max_panel_width = 64;
// A file's pages are given back this often while it is packed.
constexpr std::size_t resident_bytes = 4 << 20;

BlockFormat format_of(const Node& node) { return block_format_named(node.get<std::string>("format")); }

/// The rows and the depth of the matrix whose blocks are the operands.
std::pair<Int, Int> matrix_of(const Node& node) {
  const BlockFormat format = format_of(node);
  const auto depth_of = [&](Value piece) -> Int {
    if (!piece->is(op::constant) || piece->rank() != 2) return 0;
    const Int length = *piece->extent(1).constant();
    if (piece->dtype() == DType::u8)
      return length % format.file_bytes == 0 ? length / format.file_bytes * format.size : 0;
    const bool is_plain = piece->dtype() == DType::f32 || is_half(piece->dtype());
    return is_plain && can_quantize_to(format) && length % format.size == 0 ? length : 0;
  };
  const Int depth = depth_of(node.input(0));
  Int rows = 0;
  for (const Value piece : node.inputs) {
    if (depth == 0 || depth_of(piece) != depth || piece->elements() == 0)
      fail("{} needs constant rows of whole {} blocks, not {}", node.op->name, format.name, to_string(piece->type));
    rows += *piece->extent(0).constant();
  }
  return {rows, depth};
}

/// `load_element` would take as long as quantizing does.
void widen_block(DType dtype, const std::uint8_t* from, std::span<float> to) {
  if (dtype == DType::f32) std::memcpy(to.data(), from, to.size_bytes());
  for (std::size_t i = 0; i < to.size() && dtype != DType::f32; ++i) {
    const std::uint32_t bits = from[2 * i] | from[2 * i + 1] << 8;
    to[i] = dtype == DType::bf16 ? std::bit_cast<float>(bits << 16)
                                 : static_cast<float>(load_element(dtype, &bits, 0).real);
  }
}

void pack_row(const BlockLayout& layout, DType stored, const std::uint8_t* from, Int depth, int column,
              std::uint8_t* record) {
  const BlockFormat& format = layout.format;
  for (Int block = 0; block < depth / format.size; ++block, record += layout.record_bytes()) {
    if (stored == DType::u8) {
      layout.write(from + block * format.file_bytes, column, record);
      continue;
    }
    std::array<float, max_block_size> all;
    const std::span weights = std::span(all).first(format.size);
    widen_block(stored, from + block * format.size * size_of(stored), weights);
    // The scales are f16.
    constexpr float largest_weight = 65504;
    if (!std::ranges::all_of(weights, [](float x) { return std::abs(x) <= largest_weight; }))
      fail("a weight is too large, or not finite, and cannot be quantized");
    layout.write(quantize_block(format, weights.data()), column, record);
  }
}

Int matrices_in(const Node& pack) {
  const Int count = pack.find<Int>("matrices") ? pack.get<Int>("matrices") : 1;
  if (count < 1 || matrix_of(pack).first % count != 0) fail("the rows of a pack are not {} matrices", count);
  return count;
}

Type infer_decode(const Node& node) {
  node.get<Int>("rounds");
  const auto [rows, depth] = matrix_of(node);
  return {DType::f32, {rows, depth}};
}

Value decompose_decode(Builder& b, const Node& node) {
  const BlockLayout layout{format_of(node), 1, true};
  const auto [rows, depth] = matrix_of(node);
  return unpack_rows(b, b.add(op::pack, node.inputs, attributes_of(layout)), layout, rows, depth, iota(b, {rows}, 0));
}

Type infer_pack(const Node& node) {
  const auto [rows, depth] = matrix_of(node);
  return {DType::u8, {matrices_in(node) * packed_bytes(*layout_of(node), rows / matrices_in(node), depth)}};
}

Value decompose_pack(Builder& b, const Node& node) {
  const Tensor packed(DType::u8, *fixed_sizes(node.shape()));
  compute_pack(node, packed, 0, 1);
  return constant(b, packed);
}

Type infer_linear(const Node& node) {
  expect_operands(node, 2);
  const Value x = node.input(0);
  const Int columns = node.get<Int>("columns");
  const Int depth = x->rank() > 0 ? x->extent(-1).constant().value_or(0) : 0;
  const auto layout = layout_of(node);
  if (x->dtype() != DType::f32 || depth == 0 || columns <= 0 || !layout || depth % layout->format.size != 0 ||
      node.input(1)->type != Type{DType::u8, {packed_bytes(*layout, columns, depth)}}) {
    fail("linear cannot multiply {} by {} to give {} columns", to_string(x->type), to_string(node.input(1)->type),
         columns);
  }
  return {DType::f32, joined(part(x->shape(), 0, x->rank() - 1), {columns})};
}

Value decompose_linear(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Int columns = node.get<Int>("columns");
  const Value rows =
      unpack_rows(b, node.input(1), *layout_of(node), columns, *x->extent(-1).constant(), iota(b, {columns}, 0));
  return matmul(b, x, transpose(b, rows, {1, 0}));
}

Type infer_scaled_codes(const Node& node) {
  expect_operands(node, 2);
  const Shape& shape = node.input(0)->shape();
  if (node.input(0)->dtype() != DType::i8 || node.input(1)->type != Type{DType::f16, shape})
    fail("scaled_codes cannot scale {} by {}", to_string(node.input(0)->type), to_string(node.input(1)->type));
  return {DType::f32, shape};
}

Value decompose_scaled_codes(Builder& b, const Node& node) {
  return mul(b, cast(b, node.input(0), DType::f32), cast(b, node.input(1), DType::f32));
}

}  // namespace

const Op op::scaled_codes{"scaled_codes", infer_scaled_codes, decompose_scaled_codes};
const Op op::decode{"decode", infer_decode, decompose_decode};
const Op op::pack{"pack", infer_pack, decompose_pack};
const Op op::linear{"linear", infer_linear, decompose_linear};

Value decode(Builder& b, const Tensor& blocks, const BlockFormat& format, Int rows, Int depth, bool rounds) {
  if (rows <= 0 || depth <= 0 || depth % format.size != 0)
    fail("{} needs rows of a multiple of {} weights, not {} rows of {}", format.name, format.size, rows, depth);
  const auto bytes = static_cast<Int>(blocks.bytes());
  const Int row_blocks = bytes / format.file_bytes / rows;
  if (row_blocks != depth / format.size || row_blocks * format.file_bytes * rows != bytes) {
    fail("{} bytes are not {} rows of {} weights in {}, whose blocks of {} take {} bytes", bytes, rows, depth,
         format.name, format.size, format.file_bytes);
  }
  const Tensor shaped(DType::u8, {rows, bytes / rows}, blocks.data(), blocks.owner());
  return b.add(op::decode, {constant(b, shaped)}, {{"format", format.name}, {"rounds", Int{rounds ? 1 : 0}}});
}

Value as_quantized(Builder& b, const Tensor& weights, const BlockFormat& format, bool rounds) {
  return b.add(op::decode, {constant(b, weights)}, {{"format", format.name}, {"rounds", Int{rounds ? 1 : 0}}});
}

Value decode(Builder& b, const PackedBlocks& blocks, const Ints& shape, bool rounds) {
  const BlockFormat& format = gguf_formats()[static_cast<std::size_t>(blocks.format)];
  if (shape.empty()) fail("{} needs rows of a multiple of {} weights, not a scalar", format.name, format.size);
  const Shape whole(shape.begin(), shape.end());
  const Int rows = *sym::product(part(whole, 0, std::ssize(whole) - 1)).constant();
  return reshape(b, decode(b, blocks.data, format, rows, shape.back(), rounds), whole);
}

std::optional<BlockLayout> layout_of(const Node& node) {
  if (!node.find<std::string>("format")) return std::nullopt;
  const Int width = node.get<Int>("width");
  if (width < 1 || width > max_panel_width) fail("a panel cannot be {} columns wide", width);
  return BlockLayout{format_of(node), static_cast<int>(width), node.get<Int>("together") != 0};
}

Attributes attributes_of(const BlockLayout& layout) {
  return {{"format", layout.format.name},
          {"width", Int{layout.width}},
          {"together", Int{layout.keeps_words_together ? 1 : 0}}};
}

Int packed_bytes(const BlockLayout& layout, Int rows, Int depth) {
  return (rows + layout.width - 1) / layout.width * layout.panel_bytes(depth);
}

Value unpack_rows(Builder& b, Value packed, const BlockLayout& layout, Int rows, Int depth, Value indices) {
  const BlockFormat& format = layout.format;
  const int rank = indices->rank();
  const Expr row = sym::variable(0, rows);
  const Expr column = sym::mod(row, layout.width);
  // The bytes at an offset in each record, for each position in `inner`.
  const auto bytes = [&](const Shape& inner, const std::function<Expr(const Exprs&)>& offset) {
    const Shape shape = joined(joined(indices->shape(), {depth / format.size}), inner);
    const Exprs at = coordinates_of(shape);
    const Expr record =
        sym::floor_div(row, layout.width) * layout.panel_bytes(depth) + at[rank] * layout.record_bytes();
    const Value spread = view(b, indices, {.shape = shape, .index = part(at, 0, rank)});
    return gather(b, packed, {spread}, {rows}, shape, {record + offset(part(at, rank + 1, std::ssize(at)))});
  };
  const Shape by_group = joined(indices->shape(), {depth / format.size, format.groups(), format.group});

  const auto plane = [&](int bits, int start) {
    const Value fields = bytes({format.size / slab_size, 8 / bits, bits, 4}, [&](const Exprs& at) {
      return at[0] * layout.slab_bytes() + start + at[2] * layout.word_stride() + column * layout.column_stride(bits) +
             at[3];
    });
    const Value shifts = cast(b, mul(b, iota(b, fields->shape(), -3), bits), DType::u8);
    return reshape(b, map(b, Scalar::bit_and, {map(b, Scalar::shift_right, {fields, shifts}), (1 << bits) - 1}),
                   by_group);
  };
  Value codes = plane(format.low_bits(), 0);
  if (format.high_bits() > 0)
    codes = add(b, codes, mul(b, plane(format.high_bits(), layout.high_plane()), 1 << format.low_bits()));
  if (format.table)
    codes = take(b, constant(b, Tensor(DType::u8, {table_size}, const_cast<std::uint8_t*>(format.table))), codes, 0);
  if (format.has_float_codes) codes = bitcast(b, codes, DType::f8e4m3);

  const auto factor = [&](int start, int sub_start) {
    const auto size = static_cast<int>(size_of(format.scale_type));
    Value bits = nullptr;
    for (int i = size; i-- > 0;) {
      const Value next = cast(b, bytes({1, 1}, [&](const Exprs&) { return start + column * size + i; }),
                              size == 2 ? DType::u16 : DType::u32);
      bits = bits ? add(b, mul(b, bits, 256), next) : next;
    }
    const Value whole = cast(b, bitcast(b, bits, format.scale_type), DType::f32);
    if (!format.has_sub_scales()) return whole;
    const Value sub =
        bytes({format.groups(), 1}, [&](const Exprs& at) { return sub_start + at[0] * layout.width + column; });
    return mul(b, whole, cast(b, bitcast(b, sub, format.has_float_sub_scales ? DType::f8e4m3 : DType::i8), DType::f32));
  };
  Value weights = mul(b, sub(b, cast(b, codes, DType::f32), format.zero), factor(layout.scales(), layout.sub_scales()));
  if (format.has_min) weights = sub(b, weights, factor(layout.mins(), layout.sub_mins()));
  return reshape(b, weights, joined(indices->shape(), {depth}));
}

void compute_pack(const Node& pack, const Tensor& into, Int part, Int parts) {
  const BlockLayout layout = *layout_of(pack);
  const auto [rows, depth] = matrix_of(pack);
  const Int matrix_rows = rows / matrices_in(pack);
  const Int matrix_panels = (matrix_rows + layout.width - 1) / layout.width;
  const auto first_row_of = [&](Int share) {
    const Int panel = matrices_in(pack) * matrix_panels * share / parts;
    return panel / matrix_panels * matrix_rows + panel % matrix_panels * layout.width;
  };
  const Int first = first_row_of(part);
  const Int limit = first_row_of(part + 1);
  const auto panel_of = [&, bytes = layout.panel_bytes(depth)](Int row) {
    const Int panel = row / matrix_rows * matrix_panels + row % matrix_rows / layout.width;
    return into.values<std::uint8_t>().subspan(panel * bytes, bytes);
  };

  Int piece_start = 0;
  for (const Value piece : pack.inputs) {
    const auto& source = piece->get<Tensor>("value");
    const auto row_bytes = static_cast<Int>(source.shape()[1] * size_of(source.dtype()));
    const Int end = std::min(limit, piece_start + source.shape()[0]);
    const auto start_of = [&](Int row) {
      return static_cast<const std::byte*>(source.data()) + (row - piece_start) * row_bytes;
    };
    for (Int row = std::max(first, piece_start), kept = row; row < end; ++row) {
      const auto* blocks = reinterpret_cast<const std::uint8_t*>(start_of(row));
      const auto column = static_cast<int>(row % matrix_rows % layout.width);
      if (column == 0 && row % matrix_rows + layout.width > matrix_rows) std::ranges::fill(panel_of(row), 0);
      pack_row(layout, source.dtype(), blocks, depth, column, panel_of(row).data());
      const std::span read(start_of(kept), start_of(row + 1));
      if (read.size() < resident_bytes && row + 1 < end) continue;
      release_pages({read, source.owner()});
      kept = row + 1;
    }
    piece_start += source.shape()[0];
  }
}

}  // namespace ferrule::ir
