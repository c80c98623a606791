#include "llm/quantized_folders.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>

#include "base/check.hpp"
#include "base/interrupt.hpp"
#include "base/memory.hpp"
#include "ops/primitives.hpp"
#include "runtime/cores.hpp"

namespace ferrule::llm {
namespace {

using Byte = std::uint8_t;

/// A matrix as codes, with a scale and a zero point for each group of a row.
struct Coded {
  Int rows;
  Int depth;
  int bits;
  Int group;
  /// Writes the codes of a row.
  std::function<void(Int row, Byte* codes)> codes;
  std::function<double(Int row, Int group)> scale;
  std::function<double(Int row, Int group)> zero;  ///< Empty for 8-bit floats.
};

void for_each_row(Int rows, Int row_bytes, const std::function<void(Int row, Byte* scratch)>& work) {
  const Int parts = runtime::allowed_threads();
  std::vector<std::future<void>> all;
  for (Int part = 0; part < parts; ++part) {
    all.push_back(std::async(std::launch::async, [=, &work] {
      std::vector<Byte> scratch(row_bytes);
      for (Int row = rows * part / parts; row < rows * (part + 1) / parts; ++row) work(row, scratch.data());
    }));
  }
  for (auto& each : all) each.get();
}

/// For the sizes that no block divides.
Tensor decoded(const Coded& matrix) {
  const Tensor weights(DType::f32, {matrix.rows, matrix.depth});
  for_each_row(matrix.rows, matrix.depth, [&](Int row, Byte* codes) {
    matrix.codes(row, codes);
    for (Int k = 0; k < matrix.depth; ++k) {
      const Int group = k / matrix.group;
      const double value =
          matrix.zero ? codes[k] - matrix.zero(row, group) : load_element(DType::f8e4m3, codes, k).real;
      weights.values<float>()[row * matrix.depth + k] = static_cast<float>(value * matrix.scale(row, group));
    }
  });
  return weights;
}

Stored in_blocks(const Coded& matrix, const Ints& shape) {
  const auto size = static_cast<int>(std::gcd(std::gcd(matrix.depth, matrix.group), max_block_size));
  if (size < slab_size) return {.shape = shape, .data = decoded(matrix)};
  const auto bits = static_cast<int>(std::bit_ceil<unsigned>(matrix.bits));
  const BlockFormat format = matrix.zero ? plain_format(bits, size, true) : float8_format(size);
  const Int row_blocks = matrix.depth / size;
  const Tensor blocks(DType::u8, {matrix.rows * row_blocks * format.file_bytes});
  for_each_row(matrix.rows, matrix.depth, [&](Int row, Byte* codes) {
    matrix.codes(row, codes);
    const int per_byte = 8 / bits;
    for (Int i = 0; i < matrix.depth / per_byte && per_byte > 1; ++i) {
      int byte = 0;
      for (int field = 0; field < per_byte; ++field) byte |= codes[i * per_byte + field] << field * bits;
      codes[i] = static_cast<Byte>(byte);
    }
    for (Int number = 0; number < row_blocks; ++number) {
      const Int group = number * size / matrix.group;
      const double scale = matrix.scale(row, group);
      const std::array factors{static_cast<float>(scale),
                               static_cast<float>(matrix.zero ? scale * matrix.zero(row, group) : 0)};
      Byte* block = &blocks.values<Byte>()[(row * row_blocks + number) * format.file_bytes];
      std::memcpy(block, codes + number * size / per_byte, size / per_byte);
      std::memcpy(block + size / per_byte, factors.data(), format.file_bytes - size / per_byte);
    }
  });
  return {.shape = shape, .format = format, .data = blocks};
}

/// Field `number` of a stream of bits in 32-bit words, which start at `first` and lie `stride` apart.
int field_of(const Tensor& words, Int first, Int stride, Int number, int bits) {
  const auto word_at = [&](Int position) {
    std::uint32_t word = 0;
    std::memcpy(&word, static_cast<const std::byte*>(words.data()) + 4 * (first + position * stride), sizeof word);
    return std::uint64_t{word};
  };
  const Int bit = number * bits;
  const std::uint64_t both = word_at(bit / 32) | (bit % 32 + bits > 32 ? word_at(bit / 32 + 1) << 32 : 0);
  return static_cast<int>(both >> bit % 32) & ((1 << bits) - 1);
}

Int words_for(Int fields, int bits) { return (fields * bits + 31) / 32; }

class Repacker {
 public:
  Repacker(Checkpoint& checkpoint, bool multiplies_f8)
      : tensors_(checkpoint.tensors),
        settings_(checkpoint.quantization, "config.json, in quantization_config"),
        method_(checkpoint.quantization.is_null() ? "" : settings_.text("quant_method")),
        multiplies_f8_(multiplies_f8) {
    const std::set<std::string> known{"",    "fp8",  "fbgemm_fp8", "modelopt",
                                      "awq", "gptq", "mxfp4",      "compressed-tensors"};
    if (!known.contains(method_)) settings_.refuse("quant_method", "fp8, awq, gptq, mxfp4 or compressed-tensors");
    for (const char* key : {"sparsity_config", "transform_config"}) {
      if (!settings_[key].empty()) settings_.refuse(key, "empty");
    }
  }

  void run() {
    // Activations get their scales as they come, and the cache has a type of its own.
    std::erase_if(tensors_, [](const auto& entry) {
      return std::ranges::any_of(
          std::array{".input_scale", ".input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale"},
          [&](const char* end) { return entry.first.ends_with(end); });
    });
    std::vector<std::string> names;
    for (const auto& entry : tensors_) names.push_back(entry.first);
    for (const std::string& name : names) {
      if (!tensors_.contains(name)) continue;
      allow_interrupt();
      layer_ = name.substr(0, name.rfind('.'));
      const std::string leaf = name.substr(layer_.size());
      const DType dtype = tensors_.at(name).data.dtype();
      if (leaf == ".qweight" && (method_ == "awq" || method_ == "gptq")) repack_by_columns();
      if (leaf == ".weight_packed" && method_ == "compressed-tensors") repack_by_rows();
      if (leaf == ".weight_blocks") repack_mxfp4();
      if (leaf == ".weight" && (dtype == DType::f8e4m3 || (dtype == DType::i8 && has(".weight_scale")))) repack_bytes();
      for (const Tensor& source : std::exchange(taken_, {}))
        release_pages({{static_cast<const std::byte*>(source.data()), source.bytes()}, source.owner()});
    }
  }

 private:
  bool has(const char* leaf) const { return tensors_.contains(layer_ + leaf); }

  /// A size of -1 stands for any.
  Tensor take(const char* leaf, const std::function<bool(DType)>& has_type,
              const std::optional<Ints>& shape = std::nullopt) {
    if (!has(leaf)) fail("it lacks the tensor '{}{}', which a quantized layer needs", layer_, leaf);
    const Stored stored = tensors_.extract(layer_ + leaf).mapped();
    const auto fits = [](Int size, Int wanted) { return wanted == -1 || size == wanted; };
    if (!has_type(stored.data.dtype()) || stored.data.size() == 0 || stored.is_transposed ||
        (shape && !std::ranges::equal(stored.shape, *shape, fits))) {
      fail("the tensor '{}' is {}{}, which does not suit the others of its quantized layer", stored.name_in_file,
           name_of(stored.data.dtype()), stored.shape);
    }
    return taken_.emplace_back(stored.data);
  }
  Tensor take(const char* leaf, DType dtype, const Ints& shape) {
    return take(leaf, [&](DType found) { return found == dtype; }, shape);
  }
  void put(const char* leaf, Stored stored) {
    stored.name_in_file = layer_ + leaf;
    tensors_[layer_ + leaf] = std::move(stored);
  }

  int bits_from(const Settings& settings, const char* key) const {
    const Int bits = settings.count(key, std::nullopt, 8);
    if (bits < 2) settings.refuse(key, "from 2 to 8");
    return static_cast<int>(bits);
  }

  /// Of the weights that share a scale. The last group of a row may be short.
  Int group_size(Int depth, Int groups, const Json& stated) const {
    const Int size = stated.is_number_integer() && stated > 0 ? stated.get<Int>() : (depth + groups - 1) / groups;
    if (groups == 1) return depth;
    if (size > depth || (depth + size - 1) / size != groups)
      fail("'{}' has {} scales for rows of {}, which is not one for each {}", layer_, groups, depth, size);
    return size;
  }

  /// With activation ordering, each input says which group it is in. Sorting them makes the groups runs again.
  Ints order_of_inputs(const char* leaf, Int depth, Int group) {
    Ints order(depth);
    std::iota(order.begin(), order.end(), 0);
    if (!has(leaf)) return order;
    const Tensor groups = take(leaf, is_integer, Ints{depth});
    const auto group_of = [&](Int k) { return element(groups, k).integer; };
    std::ranges::stable_sort(order, {}, group_of);
    for (Int k = 0; k < depth; ++k) {
      if (group_of(order[k]) != k / group) fail("'{}{}' does not put {} inputs in each group", layer_, leaf, group);
    }
    if (!std::ranges::is_sorted(order)) put(".order", {.shape = {depth}, .data = i64_tensor(order, {depth})});
    return order;
  }

  /// AWQ and GPTQ, whose matrices are [inputs, outputs]. The first packs its outputs, and the second its inputs.
  void repack_by_columns() {
    const bool is_awq = method_ == "awq";
    const int bits = bits_from(settings_, "bits");
    const char* layout_key = settings_.is_set("checkpoint_format")   ? "checkpoint_format"
                             : settings_.is_set("version") && is_awq ? "version"
                                                                     : "format";
    // The first version of GPTQ stores each zero point less 1.
    const int lowered_by = is_awq ? settings_.choice<int>(layout_key, {{"gemm", 0}, {"GEMM", 0}})
                                  : settings_.choice<int>(layout_key, {{"gptq", 1}, {"gptq_v2", 0}});
    if (is_awq && bits != 4) settings_.refuse("bits", "4");
    const Tensor scales = take(".scales", is_float, Ints{-1, -1});
    const Int groups = scales.shape()[0];
    const Int rows = scales.shape()[1];
    const Int row_words = words_for(rows, bits);
    if (is_awq && rows % 8 != 0) fail("'{}' has {} outputs, and AWQ packs them in eights", layer_, rows);
    const Tensor zeros = take(".qzeros", DType::i32, {groups, row_words});
    const Tensor words = take(".qweight", DType::i32, {-1, is_awq ? row_words : rows});
    const Int depth = is_awq ? words.shape()[0] : words.shape()[0] * 32 / bits;
    const Int group = group_size(depth, groups, settings_["group_size"]);
    const Ints order = order_of_inputs(".g_idx", depth, group);
    // AWQ has the even outputs of each eight first.
    const auto place_of = [&](Int row) { return is_awq ? row / 8 * 8 + row % 8 / 2 + row % 2 * 4 : row; };
    const auto codes = [&](Int row, Byte* to) {
      for (const Int k : order)
        *to++ = is_awq ? field_of(words, k * row_words, 1, place_of(row), bits) : field_of(words, row, rows, k, bits);
    };
    const auto scale = [&](Int row, Int g) { return element(scales, g * rows + row).real; };
    const auto zero = [&](Int row, Int g) {
      return (field_of(zeros, g * row_words, 1, place_of(row), bits) + lowered_by) % (1 << bits);
    };
    put(".weight", in_blocks({rows, depth, bits, group, codes, scale, zero}, {rows, depth}));
  }

  /// compressed-tensors' integers, whose matrices are [outputs, inputs].
  void repack_by_rows() {
    settings_.require_if_set("format", "pack-quantized");
    const Tensor shape = take(".weight_shape", is_integer, Ints{2});
    const Tensor words = take(".weight_packed", DType::i32, {element(shape, 0).integer, -1});
    const Int rows = words.shape()[0];
    const Int depth = element(shape, 1).integer;
    const Int row_words = words.shape()[1];
    // Layers may differ in their bits, so those follow from the sizes.
    const int bits = depth > 0 && depth <= 8 * row_words && words_for(depth, 8) == row_words ? 8 : 4;
    if (depth < 1 || depth > 8 * row_words || words_for(depth, bits) != row_words)
      fail("'{}' has neither 4 nor 8 bits for each weight", layer_);
    const Tensor scales = take(".weight_scale", is_float, Ints{rows, -1});
    const Int groups = scales.shape()[1];
    const Int group = group_size(depth, groups, {});
    const Ints order = order_of_inputs(".weight_g_idx", depth, group);
    std::optional<Tensor> zeros;
    if (has(".weight_zero_point")) zeros = take(".weight_zero_point", DType::i32, {words_for(rows, bits), groups});
    const auto codes = [&](Int row, Byte* to) {
      for (const Int k : order) *to++ = field_of(words, row * row_words, 1, k, bits);
    };
    const auto scale = [&](Int row, Int g) { return element(scales, row * groups + g).real; };
    const auto zero = [&](Int row, Int g) { return zeros ? field_of(*zeros, g, groups, row, bits) : 1 << (bits - 1); };
    put(".weight", in_blocks({rows, depth, bits, group, codes, scale, zero}, {rows, depth}));
  }

  /// GPT-OSS's experts. GGUF has the same numbers, with a block's halves in the two nibbles.
  void repack_mxfp4() {
    constexpr int half = slab_size / 2;
    const Tensor pairs = take(".weight_blocks", DType::u8, {-1, -1, -1, half});
    const Ints& shape = pairs.shape();
    const Tensor exponents = take(".weight_scales", DType::u8, {shape[0], shape[1], shape[2]});
    const BlockFormat format = block_format_named("mxfp4");
    const Tensor blocks(DType::u8, {exponents.size() * format.file_bytes});
    for_each_row(exponents.size(), 0,
                 [to = blocks.values<Byte>(), from = pairs.values<Byte>(), scales = exponents.values<Byte>()](
                     Int number, Byte*) {
                   const auto code = [&](int k) { return from[number * half + k / 2] >> k % 2 * 4 & 15; };
                   to[number * (half + 1)] = scales[number];
                   for (int i = 0; i < half; ++i)
                     to[number * (half + 1) + 1 + i] = static_cast<Byte>(code(i) | code(i + half) << 4);
                 });
    put(".weight", {.shape = {shape[0], shape[1], shape[2] * slab_size}, .format = format, .data = blocks});
  }

  /// 8-bit floats or integers, with a scale for the matrix, for each row, or for each rectangle.
  void repack_bytes() {
    const Tensor bytes = take(".weight", [](DType) { return true; });
    const Ints& shape = bytes.shape();
    if (shape.size() != 2 && shape.size() != 3) fail("'{}' is {}, and only matrices may be quantized", layer_, shape);
    const Int depth = shape.back();
    const Int rows = shape[shape.size() - 2];
    const Int matrices = bytes.size() / rows / depth;
    const char* scale_leaf = has(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale";
    const Tensor scales = has(scale_leaf) ? take(scale_leaf, is_float) : scalar_tensor(DType::f32, {.real = 1});
    const Int across = scales.shape().size() == shape.size() ? scales.shape().back() : 1;
    const Int down = std::max<Int>(scales.size() / across / matrices, 1);
    if (scales.size() != 1 && scales.size() != matrices * down * across)
      fail("'{}' is {}, and its scales are {}", layer_, shape, scales.shape());
    const Json& stated = settings_["weight_block_size"];
    const Json sides = stated.is_array() && stated.size() == 2 ? stated : Json{0, 0};
    const Int height = down == rows ? 1 : group_size(rows, down, sides[0]);
    const Int group = group_size(depth, across, sides[1]);

    const bool is_f8 = bytes.dtype() == DType::f8e4m3;
    const bool has_squares = height == ir::scaled_square && group == ir::scaled_square;
    const bool is_dense =
        layer_.starts_with("blk.") && layer_.find("_exps") == std::string::npos && !layer_.ends_with("attn_kv_b");
    if (is_f8 && multiplies_f8_ && is_dense && shape.size() == 2 &&
        (has_squares || (across == 1 && (down == 1 || down == rows)))) {
      put(".weight", {.shape = shape, .data = bytes});
      if (!has(".scale")) put(has_squares ? ".square_scales" : ".scale", {.shape = scales.shape(), .data = scales});
      return;
    }
    const auto codes = [&](Int row, Byte* to) {
      std::ranges::transform(raw_bytes(bytes).substr(row * depth, depth), to,
                             [&](char code) { return is_f8 ? code : code ^ 128; });
    };
    const auto scale = [&](Int row, Int g) {
      return element(scales, scales.size() == 1 ? 0 : (row / rows * down + row % rows / height) * across + g).real;
    };
    Coded matrix{matrices * rows, depth, 8, group, codes, scale};
    if (!is_f8) matrix.zero = [](Int, Int) { return 128; };
    put(".weight", in_blocks(matrix, shape));
  }

  StoredTensors& tensors_;
  const Settings settings_;
  const std::string method_;
  const bool multiplies_f8_;
  std::string layer_;
  std::vector<Tensor> taken_;
};

}  // namespace

void repack_quantized_layers(Checkpoint& checkpoint, bool multiplies_f8) { Repacker(checkpoint, multiplies_f8).run(); }

}  // namespace ferrule::llm
