#include "llm/engine.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

// Of the description, and of the inputs and outputs that it implies.
constexpr int decoder_version = 2;

Tokens tokens_in(const Tensor& tensor) { return {tensor.values<Int>().begin(), tensor.values<Int>().end()}; }

}  // namespace

std::string Engine::describe(const Checkpoint& checkpoint, const Capacity& capacity, bool is_on_gpu) {
  const Config& config = checkpoint.config;
  const Json notes{{"decoder_version", decoder_version},
                   {"architecture", config.architecture},
                   {"vocabulary", checkpoint.tensors.at("token_embd.weight").shape.front()},
                   {"context", capacity.context},
                   {"sequences", capacity.sequences},
                   {"chunk", capacity.chunk},
                   {"speculates", capacity.speculates},
                   // Each new span binds the program again, which on a GPU builds a graph.
                   {"span_step", is_on_gpu ? 256 : 16},
                   {"is_recurrent", std::ranges::any_of(config.layers, &LayerConfig::is_recurrent)},
                   {"stop_tokens", config.stop_tokens},
                   {"repetition_penalty", config.repetition.penalty},
                   {"repetition_window", config.repetition.window},
                   {"tokenizer", checkpoint.tokenizer}};
  return notes.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Engine::Engine(Model compiled, std::string notes) : model(std::move(compiled)), description(std::move(notes)) {
  const auto skips_tokenizer = [](int depth, Json::parse_event_t, const Json& key) {
    return depth != 1 || key != "tokenizer";
  };
  const Json parsed = Json::parse(description, skips_tokenizer, false);
  if (!parsed.contains("decoder_version"))
    fail<ArtifactError>("the artifact is not that of a language model. Open it with `load`");
  if (parsed["decoder_version"] > decoder_version)
    fail<ArtifactError>("the language model was saved by a newer Ferrule. Upgrade Ferrule");
  capacity = {parsed.at("context"), parsed.at("sequences"), parsed.at("chunk"), parsed.at("speculates")};
  vocabulary = parsed.at("vocabulary");
  stop_tokens = parsed.at("stop_tokens").get<Tokens>();
  is_recurrent = parsed.at("is_recurrent");
  repetition = {parsed.value("repetition_penalty", 1.0), parsed.value("repetition_window", Int{0})};
  span_step_ = parsed.at("span_step");
  caches_.resize(capacity.sequences);
}

void Engine::check(const Tokens& tokens) const {
  if (tokens.empty()) fail<InputError>("the prompt has no tokens");
  if (std::ssize(tokens) > capacity.context) {
    fail<InputError>(
        "the prompt has {} tokens, and the context holds {}. Shorten it, or load the model with a larger context",
        tokens.size(), capacity.context);
  }
  for (const Int token : tokens) {
    if (token < 0 || token >= vocabulary)
      fail<InputError>("there is no token {} in a vocabulary of {}", token, vocabulary);
  }
}

Int Engine::reusable(Int slot, std::span<const Int> tokens) const {
  const Tokens& held = held_by(slot);
  const Int common = std::ranges::mismatch(held, tokens).in1 - held.begin();
  return is_recurrent && common < std::ssize(held) ? 0 : common;
}

void Engine::rewind(Int slot, Int count) {
  Cache& cache = caches_[slot];
  if (count != std::ssize(cache.tokens)) cache.bank = count > 0 ? 1 : 0;
  cache.tokens.resize(count);
}

Tensor Engine::seen_tokens(const Request& request, Int span) const {
  Tokens seen;
  for (Int slot = request.first; const Tokens& row : request.rows) {
    Tokens all = held_by(slot++);
    all.insert(all.end(), row.begin(), row.end());
    for (Int end = std::ssize(all) - request.wanted + 1; end <= std::ssize(all); ++end) {
      const Int count = repetition.window > 0 ? std::min(repetition.window, end) : end;
      seen.insert(seen.end(), all.begin() + end - count, all.begin() + end);
      seen.insert(seen.end(), span - count, all[end - 1]);
    }
  }
  return i64_tensor(seen, {std::ssize(request.rows), request.wanted, span});
}

Answer Engine::run(const Request& request) {
  const Int batch = std::ssize(request.rows);
  const Int length = std::ssize(request.rows.front());
  Tokens tokens;
  Tokens starts;
  Tokens banks;
  Tokens following;
  for (Int slot = request.first; const Tokens& row : request.rows) {
    tokens.insert(tokens.end(), row.begin(), row.end());
    starts.push_back(std::ssize(caches_[slot].tokens));
    banks.push_back(caches_[slot++].bank);
    following.insert(following.end(), row.begin() + 1, row.end());
    following.push_back(request.next_token);
    std::fill(following.end() - request.wanted, following.end(), -1);
  }
  const Int span =
      std::min((std::ranges::max(starts) + length + span_step_ - 1) / span_step_ * span_step_, capacity.context);
  const Ints sizes{request.first, request.copies, span, request.wanted, request.shows_logits ? request.wanted : 0};
  std::vector<Tensor> inputs{i64_tensor(tokens, {batch, length}), i64_tensor(starts, {batch}),
                             i64_tensor(sizes, {std::ssize(sizes)}),
                             Tensor(DType::f32, {request.sampling.empty() ? 0 : 1, batch, sampling_fields},
                                    const_cast<void*>(static_cast<const void*>(request.sampling.data())))};
  if (is_recurrent) inputs.push_back(i64_tensor(banks, {batch}));
  if (repetition.is_on()) inputs.push_back(seen_tokens(request, span));
  if (capacity.speculates) inputs.push_back(i64_tensor(following, {batch, length}));

  // A run that fails leaves its caches unknown.
  const std::span written = std::span(caches_).subspan(request.first, batch * request.copies);
  std::vector<Tokens> held;
  for (Cache& cache : written) held.push_back(std::exchange(cache, {}).tokens);
  const std::vector<Tensor> outputs = model.run(inputs);
  for (std::size_t i = 0; i < written.size(); ++i) {
    const Tokens& row = request.rows[i % batch];
    written[i].tokens = std::move(held[i]);
    written[i].tokens.insert(written[i].tokens.end(), row.begin(), row.end());
  }
  Answer answer{tokens_in(outputs[request.sampling.empty() ? 0 : 1]),
                capacity.speculates ? tokens_in(outputs[3]) : Tokens(), outputs[2]};
  if (!request.shows_logits && std::ranges::any_of(answer.chosen, [&](Int token) { return token >= vocabulary; }))
    fail("the model's logits are not finite");
  return answer;
}

}  // namespace ferrule::llm
