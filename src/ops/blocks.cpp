#include "ops/blocks.hpp"

#include <algorithm>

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
  Int rows = 0;
  for (const Value piece : node.inputs) {
    if (!piece->is(op::constant) || piece->dtype() != DType::u8 || piece->rank() != 2 || piece->elements() == 0 ||
        piece->extent(1) != node.input(0)->extent(-1) || sym::mod(piece->extent(1), format.file_bytes) != 0) {
      fail("{} needs constant rows of whole {} blocks, not {}", node.op->name, format.name, to_string(piece->type));
    }
    rows += *piece->extent(0).constant();
  }
  return {rows, *node.input(0)->extent(1).constant() / format.file_bytes * format.size};
}

Shape packed_shape(const BlockLayout& layout, Int rows, Int depth) {
  return {sym::ceil_div(rows, layout.width) * layout.panel_bytes(depth)};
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
  return {DType::u8, packed_shape(*layout_of(node), rows, depth)};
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
      node.input(1)->type != Type{DType::u8, packed_shape(*layout, columns, depth)}) {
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

}  // namespace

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
    codes = take(b, constant(b, Tensor(DType::u8, {16}, const_cast<std::uint8_t*>(format.table))), codes, 0);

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
    return mul(b, whole, cast(b, bitcast(b, sub, DType::i8), DType::f32));
  };
  Value weights = mul(b, sub(b, cast(b, codes, DType::f32), format.zero), factor(layout.scales(), layout.sub_scales()));
  if (format.has_min) weights = sub(b, weights, factor(layout.mins(), layout.sub_mins()));
  return reshape(b, weights, joined(indices->shape(), {depth}));
}

void compute_pack(const Node& pack, const Tensor& into, Int part, Int parts) {
  const BlockLayout layout = *layout_of(pack);
  const auto [rows, depth] = matrix_of(pack);
  const Int panels = (rows + layout.width - 1) / layout.width;
  const Int first = panels * part / parts * layout.width;
  const Int limit = panels * (part + 1) / parts * layout.width;
  const auto panel_of = [&, bytes = layout.panel_bytes(depth)](Int row) {
    return into.values<std::uint8_t>().subspan(row / layout.width * bytes, bytes);
  };
  if (limit > std::max(rows, first)) std::ranges::fill(panel_of(limit - 1), 0);

  Int piece_start = 0;
  for (const Value piece : pack.inputs) {
    const auto& source = piece->get<Tensor>("value");
    const Int row_bytes = source.shape()[1];
    const Int end = std::min(limit, piece_start + source.shape()[0]);
    const auto start_of = [&](Int row) {
      return static_cast<const std::byte*>(source.data()) + (row - piece_start) * row_bytes;
    };
    for (Int row = std::max(first, piece_start), kept = row; row < end; ++row) {
      const auto* blocks = reinterpret_cast<const std::uint8_t*>(start_of(row));
      std::uint8_t* record = panel_of(row).data();
      for (Int at = 0; at < row_bytes; at += layout.format.file_bytes, record += layout.record_bytes())
        layout.write(blocks + at, static_cast<int>(row % layout.width), record);
      const std::span read(start_of(kept), start_of(row + 1));
      if (read.size() < resident_bytes && row + 1 < end) continue;
      release_pages({read, source.owner()});
      kept = row + 1;
    }
    piece_start += source.shape()[0];
  }
}

}  // namespace ferrule::ir
