// Block-quantized weights, and the product that reads them in place.
#pragma once

#include "base/block_format.hpp"
#include "ferrule/options.hpp"
#include "graph/builder.hpp"

namespace ferrule::ir {

namespace op {
/// (constants u8[rows, bytes]...) {format, rounds}: the f32 matrix that these rows of blocks stand for, one below the
/// other. `rounds` lets a product round its other operand to 8 bits. The operands may also be floats, which are then
/// quantized as they are packed.
extern const Op decode;
/// (constants u8[rows, bytes]...) {format, width, together}: the same blocks in a `BlockLayout`, as a list of bytes.
/// With {matrices}, the rows are so many matrices, each of which starts a panel.
extern const Op pack;
/// (x[rows..., depth], weights) {columns, rounds, and those of `pack`}: x times weights that are packed.
extern const Op linear;
/// (codes i8, scales f16): their f32 product, as keys or values that attention decodes as it reads them. Each slab
/// along the last axis has one scale.
extern const Op scaled_codes;
}  // namespace op

/// `blocks` are bytes in any shape.
Value decode(Builder& b, const Tensor& blocks, const BlockFormat& format, Int rows, Int depth, bool rounds);
/// `weights` are floats in a matrix.
Value as_quantized(Builder& b, const Tensor& weights, const BlockFormat& format, bool rounds);
Value decode(Builder& b, const PackedBlocks& blocks, const Ints& shape, bool rounds);

/// Of a `pack`, or a product that reads one. Nothing for other nodes.
std::optional<BlockLayout> layout_of(const Node& node);
Attributes attributes_of(const BlockLayout& layout);

/// Rows of the matrix that `packed` holds, as f32[indices..., depth].
Value unpack_rows(Builder& b, Value packed, const BlockLayout& layout, Int rows, Int depth, Value indices);

/// The bytes of a packed matrix.
Int packed_bytes(const BlockLayout& layout, Int rows, Int depth);

/// Computes part `part` of `parts` of a `pack`.
void compute_pack(const Node& pack, const Tensor& into, Int part, Int parts);

}  // namespace ferrule::ir
