#include "llm/capacity.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/check.hpp"
#include "llm/mixes.hpp"
#include "runtime/device.hpp"

namespace ferrule::llm {
namespace {

constexpr Int default_context = 4096;
constexpr Int max_sequences = 1024;
constexpr Int max_cache_tokens = Int{1} << 28;
// By default so many sequences run at once, and share the room of a few.
constexpr Int default_sequences = 16;
constexpr Int default_shares = 4;
// Enough rows to be bound by arithmetic. More would only add to the masked half of attention.
constexpr Int cpu_chunk = 128;
constexpr Int gpu_chunk = 2048;
// Its heads are too wide for a GPU to fuse their attention, so its scores are stored.
constexpr Int gpu_latent_chunk = 256;

double product_of(const Ints& shape) { return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()); }

std::string in_words(double bytes) {
  return bytes < 1e9 ? fmt::format("{:.1f} MB", bytes / 1e6) : fmt::format("{:.1f} GB", bytes / 1e9);
}

DType cache_type_for(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading) {
  if (!loading.kv_cache_type.empty()) {
    const std::map<std::string, DType> known{
        {"f32", DType::f32}, {"f16", DType::f16}, {"bf16", DType::bf16}, {"q8_0", DType::i8}};
    if (!known.contains(loading.kv_cache_type))
      fail<OptionError>("kv_cache_type is '{:.60}', and must be f32, f16, bf16 or q8_0", loading.kv_cache_type);
    return known.at(loading.kv_cache_type);
  }
  if (options.precision() == Precision::bf16) return DType::bf16;
  if (options.device() != Device()) return options.precision() == Precision::f16 ? DType::f16 : DType::f32;
  // Beside quantized weights, a long cache in f32 would be a large part of what a step reads.
  const bool is_quantized =
      !checkpoint.quantization.is_null() ||
      std::ranges::any_of(checkpoint.tensors, [](const auto& each) { return each.second.format.has_value(); });
  return is_quantized && !loading.keeps_f32 ? DType::f16 : DType::f32;
}

class Planner {
 public:
  Planner(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading,
          const Numerics& numerics, const passes::Traits& traits)
      : checkpoint_(checkpoint),
        config_(checkpoint.config),
        options_(options),
        loading_(loading),
        numerics_(numerics),
        traits_(traits) {}

  Capacity plan() const {
    check_options();
    const Int context = loading_.context > 0 ? loading_.context : std::min(config_.trained_context, default_context);
    const Int least = std::max(loading_.cache_tokens, context);
    if (loading_.cache_tokens > 0 && loading_.cache_tokens < context)
      fail<OptionError>("cache_tokens is {}, and must be at least the context of {}", loading_.cache_tokens, context);
    const double free = free_bytes();
    const double spare = free - weight_bytes(checkpoint_) - working_bytes(sized(context, least));
    if (cache_bytes(sized(context, least), numerics_.cache_type) > spare) refuse(sized(context, least), free);
    if (loading_.cache_tokens > 0) return sized(context, least);

    // Room for more than one context is taken only while it leaves some memory for others.
    const bool is_asked_for = loading_.sequences > 0;
    const Int whole = pages_for(context) * page_size;
    Int tokens = std::min(is_asked_for ? loading_.sequences * whole : default_shares * std::min(whole, default_context),
                          max_cache_tokens);
    while (tokens > least &&
           cache_bytes(sized(context, tokens), numerics_.cache_type) > spare * (is_asked_for ? 0.9 : 0.25))
      tokens = is_asked_for ? tokens * 15 / 16 : tokens / 2;
    return sized(context, std::max(tokens, least));
  }

 private:
  bool is_on_gpu() const { return options_.device() != Device(); }

  double free_bytes() const {
    // The machine that an artifact is for may have any memory.
    if (options_.target() != "host") return std::numeric_limits<double>::infinity();
    const runtime::Driver& driver = runtime::driver_for(options_.device());
    const runtime::Driver::Use use(driver);
    return static_cast<double>(driver.free_bytes());
  }

  void check_options() const {
    if (loading_.context < 0 || loading_.context > config_.trained_context)
      fail<OptionError>("context is {}, and must be from 1 to the {} that the model was trained for", loading_.context,
                        config_.trained_context);
    if (loading_.sequences < 0 || loading_.sequences > max_sequences)
      fail<OptionError>("sequences is {}, and must be from 1 to {}", loading_.sequences, max_sequences);
    if (loading_.cache_tokens < 0 || loading_.cache_tokens > max_cache_tokens)
      fail<OptionError>("cache_tokens is {}, and must be from 1 to {}", loading_.cache_tokens, max_cache_tokens);
  }

  Capacity sized(Int context, Int tokens) const {
    const bool is_recurrent =
        std::ranges::any_of(config_.layers, [](const LayerConfig& layer) { return layer.mixer != Mixer::attention; });
    const Int shares = loading_.sequences > 0 ? loading_.sequences : default_shares;
    Capacity capacity{.context = context,
                      .sequences = loading_.sequences > 0 || is_recurrent ? shares : default_sequences,
                      .chunk = !is_on_gpu()               ? cpu_chunk
                               : config_.attention.latent ? gpu_latent_chunk
                                                          : gpu_chunk,
                      .speculates = loading_.speculates && config_.has_prediction_head};
    for (const LayerConfig& layer : config_.layers) {
      if (layer.window > 0 && layer.window < context) capacity.window = layer.window;
    }
    // One more page is for a copy, and one for a draft.
    const Int pages = pages_for(tokens) + 2;
    capacity.slots[full_pool] = reserved_slots + pages;
    if (capacity.window > 0)
      capacity.slots[window_pool] =
          reserved_slots + std::min(pages, shares * (pages_for(capacity.window) + 2) + pages_for(capacity.chunk));
    // Each sequence has its state, and one that it may come back to.
    if (is_recurrent) capacity.slots[state_pool] = reserved_slots + 2 * capacity.sequences + 2;
    return capacity;
  }

  double cache_bytes(const Capacity& capacity, DType cache_type) const {
    double bytes = 0;
    for (const CacheTensor& tensor : cache_tensors(config_, capacity, cache_type))
      bytes += product_of(tensor.row) *
               product_of({capacity.slots[tensor.pool], tensor.rows, static_cast<Int>(size_of(tensor.dtype))});
    return bytes;
  }

  double weight_bytes(const Checkpoint& checkpoint) const {
    const std::size_t widest =
        is_on_gpu() && (options_.precision() == Precision::bf16 || options_.precision() == Precision::f16) ? 2 : 4;
    double bytes = 0;
    for (const auto& [name, stored] : checkpoint.tensors) {
      const double count = product_of(stored.shape);
      if (stored.format) {
        const BlockLayout layout = traits_.block_layout(*stored.format);
        bytes += count * static_cast<double>(layout.record_bytes()) / product_of({layout.width, stored.format->size});
        continue;
      }
      const bool is_rounded = numerics_.rounds_to_f8 && name.starts_with("blk.") && can_be_quantized(name, stored);
      const bool is_held_twice = name == "token_embd.weight" && !checkpoint.tensors.contains("output.weight");
      const std::size_t size = size_of(stored.data.dtype());
      bytes += count *
               static_cast<double>(is_rounded                      ? 1
                                   : is_float(stored.data.dtype()) ? std::min(size, widest)
                                                                   : size) *
               (is_held_twice ? 2 : 1);
    }
    return bytes;
  }

  /// An estimate of a step's activations and logits, and of what compiling takes.
  double working_bytes(const Capacity& capacity) const {
    constexpr Int bytes_per_channel = 96;
    constexpr Int bytes_per_logit = 16;
    constexpr double overhead = 2e8;
    const auto table = checkpoint_.tensors.find("token_embd.weight");
    const Int vocabulary =
        table == checkpoint_.tensors.end() || table->second.shape.empty() ? 0 : table->second.shape.front();
    return overhead + product_of({capacity.chunk, config_.width, bytes_per_channel}) +
           product_of({capacity.sequences, vocabulary, bytes_per_logit});
  }

  [[noreturn]] void refuse(const Capacity& capacity, double free) const {
    const double weights = weight_bytes(checkpoint_);
    const double cache = cache_bytes(capacity, numerics_.cache_type);
    const double room = free - working_bytes(capacity);
    std::vector<std::string> remedies;
    const auto fitting_context = [&](double beside) {
      Int context = capacity.context;
      while (context >= page_size && beside + cache_bytes(sized(context, context), numerics_.cache_type) > room)
        context = static_cast<Int>(std::bit_floor(static_cast<std::size_t>(context - 1)));
      return context >= page_size ? context : 0;
    };
    const auto with_context = [&](double beside) {
      return fmt::format("context={}{}", fitting_context(beside),
                         loading_.cache_tokens > 0 ? " without cache_tokens" : "");
    };
    if (fitting_context(weights) > 0) remedies.push_back(with_context(weights));
    if (weights + cache_bytes(capacity, DType::i8) <= room) remedies.emplace_back("kv_cache_type=\"q8_0\"");
    for (const char* mix : {"Q8_0", "Q4_K_M", "Q3_K_M", "Q2_K"}) {
      Checkpoint smaller{.config = config_, .tensors = checkpoint_.tensors};
      for (auto& [name, stored] : smaller.tensors) {
        if (stored.data.dtype() != DType::u8) stored.format.reset();
      }
      apply_mix(smaller, mix);
      const double bytes = weight_bytes(smaller);
      if (bytes >= weights || fitting_context(bytes) == 0) continue;
      remedies.push_back(fmt::format("quantize=\"{}\" ({} of weights){}", mix, in_words(bytes),
                                     bytes + cache <= room ? "" : " and " + with_context(bytes)));
      break;
    }
    if (remedies.empty())
      remedies.push_back(fmt::format("a file of at most {}", in_words(std::max(room - cache, 0.0))));
    remedies.push_back(fmt::format("{} more memory", in_words(weights + cache - room)));
    fail(
        "it needs {} for its weights, {} for its cache and about {} to work in, and the {} has {} free. It would fit "
        "with {}",
        in_words(weights), in_words(cache), in_words(working_bytes(capacity)), is_on_gpu() ? "GPU" : "machine",
        in_words(free), fmt::join(remedies, ", or with "));
  }

  const Checkpoint& checkpoint_;
  const Config& config_;
  const CompileOptions& options_;
  const LoadOptions& loading_;
  const Numerics& numerics_;
  const passes::Traits& traits_;
};

}  // namespace

Numerics numerics_for(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading,
                      const passes::Traits& traits) {
  const bool is_on_gpu = options.device() != Device();
  // The kernel that reads pages in place is the one that can also read bytes.
  const auto folds_heads = [reads = traits.attends_to_codes](Int heads, Int width) {
    return reads(DType::bf16, heads, width, width);
  };
  const bool multiplies_f8 = traits.multiplies_f8 && !loading.keeps_f32;
  const bool rounds_to_f8 = !loading.quantize.empty() && mix_named(loading.quantize) == float8_mix;
  if (rounds_to_f8 && !multiplies_f8)
    fail<OptionError>(
        "quantize=\"FP8\" needs a GPU with FP8 tensor cores, and a precision other than f32. \"Q8_0\" is as small");
  return {.cache_type = cache_type_for(checkpoint, options, loading),
          .rounds_activations = !loading.keeps_f32,
          .multiplies_f8 = multiplies_f8,
          .rounds_to_f8 = rounds_to_f8,
          .search_bits = is_on_gpu ? 4 : 2,
          .merges_gate_and_up = is_on_gpu,
          .folds_heads = folds_heads};
}

std::vector<LayerConfig> layers_of(const Config& config, const Capacity& capacity) {
  std::vector<LayerConfig> layers = config.layers;
  if (capacity.speculates) layers.push_back(config.layers.back());
  return layers;
}

Pool pool_of(const LayerConfig& layer, const Capacity& capacity) {
  if (layer.mixer != Mixer::attention) return state_pool;
  return layer.window > 0 && capacity.window > 0 ? window_pool : full_pool;
}

std::vector<CacheTensor> cache_tensors(const Config& config, const Capacity& capacity, DType cache_type) {
  std::vector<CacheTensor> tensors;
  for (Int number = 0; const LayerConfig& layer : layers_of(config, capacity)) {
    const std::string prefix = fmt::format("blk.{}.", number++);
    const Pool pool = pool_of(layer, capacity);
    const auto add_pages = [&](const char* name, Int heads, Int width) {
      tensors.push_back({prefix + name, pool, heads * page_size, {width}, cache_type});
      if (cache_type == DType::i8)
        tensors.push_back({prefix + name + ".scales",
                           pool,
                           heads * page_size,
                           {width % slab_size == 0 ? width / slab_size : 1},
                           DType::f16});
    };
    const DeltaNetConfig& net = config.delta_net;
    if (layer.mixer == Mixer::delta_net) {
      tensors.push_back(
          {prefix + "recent",
           pool,
           1,
           {config.convolution_taps - 1, 2 * net.key_heads * net.key_width + net.value_heads * net.value_width}});
      tensors.push_back({prefix + "memory", pool, 1, {net.value_heads, net.key_width, net.value_width}});
    } else if (layer.mixer == Mixer::convolution) {
      tensors.push_back({prefix + "recent", pool, 1, {config.convolution_taps - 1, config.width}});
    } else if (const auto& latent = config.attention.latent) {
      add_pages("keys", 1, latent->width + latent->rotated_width);
    } else if (!layer.shares_with) {
      add_pages("keys", layer.kv_heads, layer.head_width);
      add_pages("values", layer.kv_heads, layer.head_width);
    }
  }
  return tensors;
}

Capacity capacity_for(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading,
                      const Numerics& numerics, const passes::Traits& traits) {
  return Planner(checkpoint, options, loading, numerics, traits).plan();
}

}  // namespace ferrule::llm
