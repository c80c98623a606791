#include "llm/engine.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "base/memory.hpp"

namespace ferrule::llm {
namespace {

// Of the description, and of the inputs and outputs that it implies.
constexpr int decoder_version = 2;

}  // namespace

std::string Description::notes_for(const Checkpoint& checkpoint, const Capacity& capacity, bool is_on_gpu) {
  const Config& config = checkpoint.config;
  Int short_context = 0;
  for (const LayerConfig& layer : config.layers) {
    if (layer.rope && !layer.rope->long_frequencies.empty()) short_context = layer.rope->short_context;
  }
  const Json notes{{"decoder_version", decoder_version},
                   {"architecture", config.architecture},
                   {"vocabulary", checkpoint.tensors.at("token_embd.weight").shape.front()},
                   {"context", capacity.context},
                   {"sequences", capacity.sequences},
                   {"chunk", capacity.chunk},
                   {"window", capacity.window},
                   {"speculates", capacity.speculates},
                   {"slots", capacity.slots},
                   {"is_recurrent", capacity.slots[state_pool] > 0},
                   {"has_sinks", config.attention.has_sinks},
                   {"short_context", short_context},
                   {"pads_sizes", is_on_gpu},
                   {"stop_tokens", config.stop_tokens},
                   {"repetition_penalty", config.repetition.penalty},
                   {"repetition_window", config.repetition.window},
                   {"tokenizer", checkpoint.tokenizer}};
  return notes.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Int Description::padded(Int size, Int unit, Int steps) const {
  const Int step =
      pads_sizes ? std::max(unit, static_cast<Int>(std::bit_floor(static_cast<std::size_t>(size))) / steps) : 1;
  return round_up(size, step);
}

Description::Description(std::string notes) : text(std::move(notes)) {
  const auto skips_tokenizer = [](int depth, Json::parse_event_t, const Json& key) {
    return depth != 1 || key != "tokenizer";
  };
  const Json parsed = Json::parse(text, skips_tokenizer, false);
  if (!parsed.contains("decoder_version"))
    fail<ArtifactError>("the artifact is not that of a language model. Open it with `load`");
  version = parsed["decoder_version"];
  if (version > decoder_version)
    fail<ArtifactError>("the language model was saved by a newer Ferrule. Upgrade Ferrule");
  capacity = {.context = parsed.at("context"),
              .sequences = parsed.at("sequences"),
              .chunk = parsed.at("chunk"),
              .speculates = parsed.at("speculates")};
  vocabulary = parsed.at("vocabulary");
  stop_tokens = parsed.at("stop_tokens").get<Tokens>();
  is_recurrent = parsed.at("is_recurrent");
  if (version == 1) {
    span_step = parsed.at("span_step");
    return;
  }
  capacity.window = parsed.at("window");
  capacity.slots = parsed.at("slots");
  repetition = {parsed.at("repetition_penalty"), parsed.at("repetition_window")};
  has_sinks = parsed.at("has_sinks");
  short_context = parsed.at("short_context");
  pads_sizes = parsed.at("pads_sizes");
}

}  // namespace ferrule::llm
