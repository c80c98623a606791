#include "interpreter/algorithms.hpp"

#include <algorithm>
#include <map>

#include "ops/algorithms.hpp"
#include "ops/selection.hpp"
#include "ops/spectrum.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::ir {
namespace {

struct Call {
  const Node& node;
  std::span<const Tensor> operands;
  Ints sizes;  ///< The attributes that are.
  Tensor result;

  Int length() const { return operands[0].shape().back(); }
  Int integer(std::size_t operand, Int offset) const { return element(operands[operand], offset).integer; }
  double real(std::size_t operand, Int offset) const { return element(operands[operand], offset).real; }
  void set(Int offset, Number value) const { store_element(result.dtype(), result.data(), offset, value); }
};

void run_argsort(Call& call) {
  const std::array operands{call.operands[0], scalar_tensor(DType::i64, {.integer = call.result.shape().back()})};
  const char* function = call.node.get<Int>("descending") != 0 ? "argsort_descending" : "argsort";
  call.result = runtime::call_host_function(function, operands, call.node.source);
}

/// `part_at(i, 0)` and `part_at(i, 1)` are the parts of point `i`. Gives f64[n, 2].
Tensor transform_of(const Call& call, Int n, const std::function<double(Int, int)>& part_at) {
  const Tensor signal(DType::f64, {n, 2});
  for (Int i = 0; i < 2 * n; ++i) signal.values<double>()[i] = part_at(i / 2, static_cast<int>(i % 2));
  return runtime::fourier_transform(signal, call.node.get<Int>("inverse") != 0);
}

double part_of_bin(const Tensor& spectrum, Int bin, Int part) {
  return spectrum.size() == 0 ? 0 : spectrum.values<double>()[(2 * bin + part) % spectrum.size()];
}

void run_fourier(Call& call) {
  const Ints& shape = call.operands[0].shape();
  const int axis = transformed_axis(call.node);
  const Int n = shape[axis];
  const Int parts = shape.back();
  const Int bins = call.result.shape()[axis];
  Int inner = 1;
  for (const Int extent : part(shape, axis + 1, std::ssize(shape) - 1)) inner *= extent;
  for (Int row = 0; row < call.result.size() / bins / 2; ++row) {
    const auto offset = [&](Int i, Int length) { return (row / inner * length + i) * inner + row % inner; };
    const Tensor spectrum = transform_of(
        call, n, [&](Int i, int part) { return part < parts ? call.real(0, offset(i, n) * parts + part) : 0; });
    for (Int i = 0; i < 2 * bins; ++i)
      call.set(offset(i / 2, bins) * 2 + i % 2, {.real = part_of_bin(spectrum, i / 2, i % 2)});
  }
}

void run_fft(Call& call) {
  constexpr std::size_t scale = 2;
  constexpr std::size_t first_part = 3;
  const Int rows = call.operands[0].shape()[1];
  const Int n = call.length();
  const Int bins = call.sizes[0];
  const auto layout = static_cast<FftLayout>(call.node.get<Int>("layout"));
  for (Int row = 0; row < call.operands[0].shape()[0] * rows; ++row) {
    const Tensor spectrum = transform_of(call, n, [&](Int i, int part) {
      return first_part + part < call.operands.size() ? call.real(first_part + part, row * n + i) : 0;
    });
    for (Int i = 0; i < 2 * bins; ++i) {
      const Int bin = i / 2;
      const double value = part_of_bin(spectrum, bin, i % 2) * call.real(scale, 0);
      if (layout == FftLayout::power) {
        const Int sum = (row / rows * ((rows + summed_rows - 1) / summed_rows) + row % rows / summed_rows) * bins + bin;
        call.set(sum, {.real = element(call.result, sum).real + value * value});
      } else {
        const Int place = layout == FftLayout::rows ? row * bins + bin : (row / rows * bins + bin) * rows + row % rows;
        call.set(place * 2 + i % 2, {.real = value});
      }
    }
  }
}

void sort_each_run(const Call& call, Int run, Int kept) {
  const Int length = call.result.shape().back();
  for (Int row = 0; row < call.result.shape().front() && kept > 0; ++row) {
    for (Int written = 0, first = 0; written < length; written += kept, first += run) {
      Ints words;
      for (Int i = first; i < std::min(first + run, call.length()); ++i)
        words.push_back(call.integer(0, row * call.length() + i));
      std::ranges::sort(words);
      words.resize(std::min(kept, length - written), INT64_MAX);
      std::ranges::copy(words, call.result.values<Int>().begin() + row * length + written);
    }
  }
}

void run_sort_runs(Call& call) { sort_each_run(call, std::max<Int>(call.sizes[0], 0), call.sizes[1]); }

void run_merge_runs(Call& call) {
  const Int merged = 2 * sort_tile << std::clamp<Int>(call.integer(1, 0), 0, 31);
  sort_each_run(call, merged, merged);
}

void run_pack_flags(Call& call) {
  for (Int i = 0; i < call.length(); ++i) {
    if (call.integer(0, i) == 0) continue;
    const std::span block = call.result.values<std::uint32_t>().subspan(i / flag_block * (flag_words + 1));
    block[i % flag_block / flag_word_bits] |= 1U << i % flag_word_bits;
    ++block[flag_words];
  }
}

void run_flag_offsets(Call& call) {
  for (Int i = 0, next = 0; i < call.operands[0].size() * flag_word_bits; ++i) {
    if (i % flag_block == 0) next = std::max<Int>(call.integer(1, i / flag_word_bits), 0);
    const bool is_set = (call.integer(0, i / flag_word_bits) >> i % flag_word_bits & 1) != 0;
    if (is_set && next < call.result.size()) call.set(next++, {.integer = i});
  }
}

void run_suppress(Call& call) {
  for (Int first = 0; first < call.result.size(); first += call.length()) {
    const auto box = [&](Int i) {
      std::array<float, 4> corners{};
      for (std::size_t k = 0; k < corners.size(); ++k) corners[k] = static_cast<float>(call.real(k, first + i));
      return corners;
    };
    const Int count = std::min(call.integer(4, first), call.length());
    Ints kept;
    for (Int i = 0; i < count && std::ssize(kept) < call.integer(5, first); ++i) {
      const auto covers = [&](Int other) {
        return runtime::box_overlap(box(i).data(), box(other).data()) > call.real(6, first);
      };
      if (std::ranges::none_of(kept, covers)) kept.push_back(i);
    }
    kept.resize(call.length(), -1);
    std::ranges::copy(kept, call.result.values<Int>().begin() + first);
  }
}

}  // namespace

Tensor evaluate_algorithm(const Node& node, std::span<const Tensor> operands, const Sizes& sizes) {
  static const std::map<const Op*, void (*)(Call&)> meanings{
      {&op::argsort, run_argsort},           {&op::fourier, run_fourier},       {&op::fft, run_fft},
      {&op::sort_runs, run_sort_runs},       {&op::merge_runs, run_merge_runs}, {&op::pack_flags, run_pack_flags},
      {&op::flag_offsets, run_flag_offsets}, {&op::suppress, run_suppress},
  };
  ensure(meanings.contains(node.op), "the interpreter runs only primitives");
  Call call{node, operands, sizes.of(sizes_of_algorithm(node)), zeroed_tensor(node.dtype(), sizes.of(node.shape()))};
  if (call.result.size() > 0) meanings.at(node.op)(call);
  return call.result;
}

}  // namespace ferrule::ir
