#include "llm/mixes.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

struct Mix {
  std::string_view name;
  const char* usual;
  /// For the values and the way down, in about half of the layers.
  const char* finer;
  /// For those in the other layers, and for the output of attention.
  const char* middling = usual;
};

constexpr std::array mixes{
    Mix{"Q8_0", "q8_0", "q8_0"},           Mix{"Q6_K", "q6_k", "q6_k"},           Mix{"Q5_K_M", "q5_k", "q6_k"},
    Mix{"Q5_K_S", "q5_k", "q5_k"},         Mix{"Q5_1", "q5_1", "q5_1"},           Mix{"Q5_0", "q5_0", "q5_0"},
    Mix{"Q4_K_M", "q4_k", "q6_k"},         Mix{"Q4_K_S", "q4_k", "q4_k"},         Mix{"Q4_1", "q4_1", "q4_1"},
    Mix{"Q4_0", "q4_0", "q4_0"},           Mix{"IQ4_NL", "iq4_nl", "iq4_nl"},     Mix{"IQ4_XS", "iq4_xs", "iq4_xs"},
    Mix{"Q3_K_L", "q3_k", "q5_k", "q5_k"}, Mix{"Q3_K_M", "q3_k", "q4_k", "q4_k"}, Mix{"Q3_K_S", "q3_k", "q3_k"},
    Mix{"Q2_K", "q2_k", "q3_k", "q3_k"}};

/// For rows that the large blocks do not divide.
const std::map<std::string, const char*> with_small_blocks{{"q2_k", "q4_0"}, {"q3_k", "q4_0"}, {"q4_k", "q5_0"},
                                                           {"q5_k", "q5_1"}, {"q6_k", "q8_0"}, {"iq4_xs", "iq4_nl"}};

bool mentions(const std::string& name, std::string_view word) { return name.find(word) != std::string::npos; }

/// The first and the last eighth, and every third between them.
bool is_sensitive(Int layer, Int layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

std::string format_for(const std::string& name, const Mix& mix, const Checkpoint& checkpoint) {
  const bool gives_logits =
      name == (checkpoint.tensors.contains("output.weight") ? "output.weight" : "token_embd.weight");
  if (gives_logits) return mix.name == "Q8_0" ? "q8_0" : "q6_k";
  if (mentions(name, ".attn_v.") || mentions(name, ".ffn_down")) {
    const Int layer = std::strtol(name.c_str() + name.find('.') + 1, nullptr, 10);
    return is_sensitive(layer, std::ssize(checkpoint.config.layers)) ? mix.finer : mix.middling;
  }
  if (mentions(name, ".attn_qkv.") && mix.name == "Q4_K_M") return "q5_k";
  return mentions(name, ".attn_output.") || mentions(name, ".attn_qkv.") ? mix.middling : mix.usual;
}

/// A stack whose matrices lie transposed, as one whose matrices do not.
Tensor with_rows_together(const Tensor& data, const Ints& shape) {
  const Tensor copy(data.dtype(), shape);
  const auto size = static_cast<Int>(size_of(data.dtype()));
  const Int depth = shape.back();
  const Int rows = shape[shape.size() - 2];
  auto* to = static_cast<char*>(copy.data());
  const char* from = raw_bytes(data).data();
  for (Int row = 0; row < data.size() / depth; ++row) {
    for (Int k = 0; k < depth; ++k)
      to = std::copy_n(from + ((row / rows * depth + k) * rows + row % rows) * size, size, to);
  }
  return copy;
}

}  // namespace

std::string mix_named(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  if (name == "Q3_K" || name == "Q4_K" || name == "Q5_K") name += "_M";
  std::vector<std::string_view> known{float8_mix};
  for (const Mix& mix : mixes) known.push_back(mix.name);
  if (std::ranges::count(known, name) == 0)
    fail<OptionError>("quantize is '{:.60}', and must be one of {}", name, fmt::join(known, ", "));
  return name;
}

bool can_be_quantized(const std::string& name, const Stored& stored) {
  // Routers, convolutions, gates and positions are small and delicate, and latent attention reads its matrices
  // transposed.
  constexpr std::array kept{"ffn_gate_inp", "conv1d",        "shortconv.conv",       "ssm_alpha",
                            "ssm_b",        "position_embd", "per_layer_model_proj", "attn_kv_b",
                            "attn_k_b",     "attn_v_b"};
  const DType dtype = stored.data.dtype();
  return name.ends_with(".weight") && stored.shape.size() >= 2 && stored.shape.back() % slab_size == 0 &&
         !stored.format && (dtype == DType::f32 || is_half(dtype)) &&
         std::ranges::none_of(kept, [&](const char* word) { return mentions(name, word); });
}

void apply_mix(Checkpoint& checkpoint, const std::string& name) {
  // Experts have no kernel for 8-bit floats, and take integers of that size. Other layers are rounded in the graph.
  const bool is_f8 = name == float8_mix;
  const Mix& mix = *std::ranges::find(mixes, is_f8 ? "Q8_0" : name, &Mix::name);
  for (auto& [tensor, stored] : checkpoint.tensors) {
    if (!can_be_quantized(tensor, stored) || (is_f8 && !mentions(tensor, "_exps"))) continue;
    stored.format = block_format_named(format_for(tensor, mix, checkpoint));
    if (stored.shape.back() % stored.format->size != 0)
      stored.format = block_format_named(with_small_blocks.at(stored.format->name));
  }
}

void lay_rows_together(Checkpoint& checkpoint) {
  for (auto& [name, stored] : checkpoint.tensors) {
    if (stored.format && std::exchange(stored.is_transposed, false))
      stored.data = with_rows_together(stored.data, stored.shape);
  }
}

}  // namespace ferrule::llm
