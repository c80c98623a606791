#include "codegen/vulkan/slabs.hpp"

#include <cstring>

#include "base/lists.hpp"

namespace ferrule::vulkan {
namespace {

constexpr int quads_in_slab = slab_size / 4;

int groups_in_slab(const BlockFormat& format) { return std::max(slab_size / format.group, 1); }

/// Quad `number` of a plane of `bits` bits.
Value field_of(std::span<const Value> plane, int bits, int number) {
  return plane[number % bits] >> number / bits * bits & ((1U << bits) - 1) * 0x01010101U;
}

Value entries_of(const std::uint8_t* table, const Value& codes) {
  Shader& shader = *codes.shader;
  std::array<Int, 2> halves{};
  std::memcpy(halves.data(), table, table_size);
  Values entries;
  for (const Value& code : unpack({codes}, DType::u8, 4)) {
    const Value half = select(code < 8, shader.constant({.integer = halves[0]}, DType::i64), halves[1]);
    entries.push_back(convert(half >> (code & 7) * 8, DType::u32) & 0xff);
  }
  return pack(entries, DType::u8).front();
}

}  // namespace

// The words are the planes of codes; the scale and its sub-scales; and the min and its sub-mins.
Values fetch_slab(KernelShader& shader, const BlockLayout& layout, const Value& matrix, Int depth, const Value& column,
                  const Value& number, const Value& exists) {
  const BlockFormat& format = layout.format;
  const int slabs = format.size / slab_size;
  const Value own = convert(column, DType::u32) % layout.width;
  const Value slab = convert(number, DType::u32) % slabs;
  const Value record = matrix +
                       convert(convert(column, DType::u32) / layout.width, DType::i64) * layout.panel_bytes(depth) +
                       convert(number, DType::u32) / slabs * layout.record_bytes();
  Values words;
  const auto load = [&](const Value& offset, int bytes) {
    words = joined(std::move(words), shader.load_or_zeros(record + offset, bytes, exists));
  };
  const Value planes = slab * layout.slab_bytes();
  load(planes + own * layout.column_stride(format.low_bits()), 4 * format.low_bits());
  load(planes + layout.high_plane() + own * layout.column_stride(format.high_bits()), 4 * format.high_bits());
  const auto load_factor = [&](int whole, int parts) {
    load(own * bytes_of(format.scale_type) + whole, bytes_of(format.scale_type));
    for (int i = 0; i < groups_in_slab(format) && format.has_sub_scales(); ++i)
      load((slab * slab_size / format.group + i) * layout.width + own + parts, 1);
  };
  load_factor(layout.scales(), layout.sub_scales());
  if (format.has_min) load_factor(layout.mins(), layout.sub_mins());
  return words;
}

Slab::Slab(const BlockFormat& format, const Values& words) : format_(format), planes_(part(words, 0, format.bits)) {
  auto next = words.begin() + format.bits;
  const auto factors = [&](bool are_floats) {
    Values each(groups_in_slab(format), unpack({*next++}, format.scale_type, 1).front());
    for (std::size_t i = 0; i < each.size() && format.has_sub_scales(); ++i, ++next)
      each[i] = each[i] * (are_floats ? widen_float8(*next) : unpack({*next}, DType::i8, 1).front());
    return each;
  };
  scales_ = factors(format.has_float_sub_scales);
  bases_ = format.has_min ? factors(false) : scales_;
  for (Value& base : bases_) base = format.has_min ? -base : base * -format.zero;
}

Value Slab::quad(int number) const {
  const int low = format_.low_bits();
  Value codes = field_of(planes_, low, number);
  if (format_.high_bits() > 0)
    codes = codes | field_of(std::span(planes_).subspan(low), format_.high_bits(), number) << low;
  return format_.table ? entries_of(format_.table, codes) : codes;
}

Values Slab::weights() const {
  Values all;
  for (int number = 0; number < quads_in_slab; ++number) {
    const int group = number * groups() / quads_in_slab;
    for (const Value& code : unpack({quad(number)}, DType::u8, 4))
      all.push_back(multiply_add(format_.has_float_codes ? widen_float8(code) : code, scale(group), base(group)));
  }
  return all;
}

}  // namespace ferrule::vulkan
