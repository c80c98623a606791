// Each group tries some spacings around the one that just covers it. Each spacing gives codes, to which a line is then
// fitted by least squares, and the best fit wins. Large weights count for more, since they decide more of a product.
#include "base/block_quantizer.hpp"

#include <cmath>

namespace ferrule {
namespace {

// The spacings are tried side by side, in the lanes of a vector.
constexpr int tries = 16;
using Lanes = std::array<float, tries>;
constexpr int largest_sub_scale = 127;

/// weight = scale * (code - zero) - min
struct Line {
  float scale = 0;
  float min = 0;
};

float rounded(float x) {
  constexpr float without_fraction = 0x1.8p23F;
  return (x + without_fraction) - without_fraction;
}

class Quantizer {
 public:
  explicit Quantizer(const BlockFormat& format)
      : format_(format),
        lowest_(static_cast<float>((format.table ? format.table[0] : 0) - format.zero)),
        highest_(static_cast<float>(format.largest_code() - format.zero)) {}

  Line fit(std::span<const float> group) const {
    const auto [least, most] = std::ranges::minmax(group);
    const float start = format_.has_min ? least : 0;
    // The end of the codes that lies further from zero goes to the largest weight.
    const float reach = format_.has_min ? most - least : -least > most ? least : most;
    if (!std::isnormal(highest_ / reach)) return {0, -start};
    float squares = 0;
    for (const float x : group) squares += x * x;
    const float typical = std::sqrt(squares / static_cast<float>(group.size()));

    const float end = format_.has_min ? highest_ : lowest_;
    const float step = (highest_ - lowest_) / static_cast<float>((1 << format_.bits) - 1);
    Lanes inverses;
    for (int i = 0; i < tries; ++i) inverses[i] = (end + step * static_cast<float>(i - tries / 2) / 8) / reach;

    // Weighted sums of 1, of the weights, and for each try of the codes, their squares and their products with weights.
    float total = 0;
    float weights = 0;
    Lanes codes{};
    Lanes code_squares{};
    Lanes products{};
    for (const float x : group) {
      const float importance = typical + std::abs(x);
      total += importance;
      weights += importance * x;
      Lanes nearest;
      for (int i = 0; i < tries; ++i) nearest[i] = within_range((x - start) * inverses[i]);
      if (format_.table) nearest = nearest_entries(nearest);
      for (int i = 0; i < tries; ++i) {
        codes[i] += importance * nearest[i];
        code_squares[i] += importance * nearest[i] * nearest[i];
        products[i] += importance * nearest[i] * x;
      }
    }
    Line best{reach / end, -start};
    double most_explained = 0;
    for (int i = 0; i < tries; ++i) {
      const double mean_code = format_.has_min ? double{codes[i]} / total : 0;
      const double covariance = products[i] - mean_code * weights;
      const double scale = covariance / (code_squares[i] - mean_code * codes[i]);
      if (!std::isfinite(scale) || scale * covariance <= most_explained) continue;
      most_explained = scale * covariance;
      best = {static_cast<float>(scale), format_.has_min ? static_cast<float>(scale * mean_code - weights / total) : 0};
    }
    return best;
  }

  void encode(std::span<const float> group, Line line, std::uint8_t* codes) const {
    const float inverse = std::isnormal(line.scale) ? 1 / line.scale : 0;
    for (const float x : group) {
      const int code = static_cast<int>(within_range((x + line.min) * inverse)) + format_.zero;
      int entry = 0;
      for (int i = 1; format_.table && i < table_size; ++i) entry += 2 * code > format_.table[i - 1] + format_.table[i];
      *codes++ = static_cast<std::uint8_t>(format_.table ? entry : code);
    }
  }

 private:
  float within_range(float x) const { return rounded(std::min(std::max(x, lowest_), highest_)); }

  Lanes nearest_entries(const Lanes& values) const {
    Lanes nearest;
    nearest.fill(lowest_);
    for (int entry = 1; entry < table_size; ++entry) {
      const auto value = static_cast<float>(format_.table[entry] - format_.zero);
      const auto gap = static_cast<float>(format_.table[entry] - format_.table[entry - 1]);
      for (int i = 0; i < tries; ++i) nearest[i] += values[i] > value - gap / 2 ? gap : 0;
    }
    return nearest;
  }

  const BlockFormat& format_;
  const float lowest_;
  const float highest_;
};

/// Stores one field of the lines in a block, and leaves in them what was stored.
void share_factor(const BlockFormat& format, std::span<Line> lines, float Line::* field, std::uint32_t& bits,
                  std::int8_t* multiples) {
  const auto stored = [&](double value) {
    store_element(format.scale_type, &bits, 0, {.real = value});
    return static_cast<float>(load_element(format.scale_type, &bits, 0).real);
  };
  if (!format.has_sub_scales()) {
    lines.front().*field = stored(lines.front().*field);
    return;
  }
  // Rounded up, since it is often subnormal, and the largest must not be cut off.
  constexpr double least_half = 0x1p-24;
  float largest = 0;
  for (const Line& line : lines) largest = std::max(largest, std::abs(line.*field));
  const float unit = stored(largest / largest_sub_scale * 1.001 + least_half);
  for (Line& line : lines) {
    *multiples = static_cast<std::int8_t>(rounded(line.*field / unit));
    line.*field = unit * static_cast<float>(*multiples++);
  }
}

}  // namespace

bool can_quantize_to(const BlockFormat& format) {
  return !format.has_float_codes && format.scale_type == DType::f16 &&
         (!format.table || std::is_sorted(format.table, format.table + table_size));
}

Block quantize_block(const BlockFormat& format, const float* weights) {
  const Quantizer quantizer(format);
  const auto group_of = [&](int number) { return std::span(weights + number * format.group, format.group); };
  Block block{};
  std::array<Line, std::tuple_size_v<decltype(block.sub_scales)>> all;
  const std::span lines = std::span(all).first(format.groups());
  for (int i = 0; i < format.groups(); ++i) lines[i] = quantizer.fit(group_of(i));
  share_factor(format, lines, &Line::scale, block.scale, block.sub_scales.data());
  if (format.has_min) share_factor(format, lines, &Line::min, block.min, block.sub_mins.data());
  for (int i = 0; i < format.groups(); ++i) quantizer.encode(group_of(i), lines[i], &block.codes[i * format.group]);
  return block;
}

}  // namespace ferrule
