// What the layers of a decoder share while its graph is built. Their inputs and results are [tokens, width].
#pragma once

#include "llm/decoder.hpp"
#include "llm/weights.hpp"
#include "nn/shapes.hpp"

namespace ferrule::llm {

using nn::extent;

class Decoder {
 public:
  Decoder(const Checkpoint& checkpoint, const Capacity& capacity, const Numerics& numerics,
          const StepSizes<Dim>& sizes);

  Graph build();

 private:
  // decoder.cpp
  Value column(const Value& table, int field) const { return squeeze(narrow(table, 1, field, 1), 1); }
  Value of_rows(const Value& x) const { return narrow(x, 0, 0, sizes_.rows); }
  bool has_segments() const { return sizes_.segments != 0; }
  Dim segment_length() const;
  /// [tokens, ...] becomes [segments, length, ...]. A short segment repeats its last token.
  Value in_segments(const Value& x);
  /// Puts the results of rows, and those of segments if there are any, in the order of the tokens.
  Value in_token_order(const Value& rows, const std::function<Value()>& segments) const;
  Value normed(const Value& x, const std::string& name, std::optional<double> epsilon = std::nullopt);
  /// Once tokens no longer mix, only some need the rest.
  using Narrowing = std::function<Value(const Value&)>;
  Value hidden_states(const Narrowing& at_end);
  Value layer_embeddings(const Value& ids, const Value& embedded);
  Value layer(Value x, std::size_t number, const Narrowing& after_mixing, const std::optional<Value>& own_embedding);
  Value logits_of(const Value& x, const std::string& head);
  Value drafts(const Value& hidden, const Value& wanted, const Value& chosen);
  void copy_pages(const Value& copies);

  // attention.cpp
  Value self_attention(const Value& x, const std::string& prefix, const LayerConfig& layer);
  Value latent_attention(const Value& x, const std::string& prefix, const LayerConfig& layer);
  Value rotated(const Value& heads, const LayerConfig& layer);
  void write_pages(const std::string& name, const Value& fresh);
  Value read_pages(const std::string& name, const Value& pages);
  Value mask_for(const Value& positions, Dim span, const LayerConfig& layer, const std::string& prefix,
                 const std::vector<Dim>& heads);
  Value attend(const Value& wide_q, const std::string& prefix, const LayerConfig& layer);

  // recurrent.cpp
  struct Advance {
    Value output, state;
  };
  /// Its operands are [sequences, length, ...], and `lengths` says how many tokens of each count, if not all do.
  using Recurrence = std::function<Advance(const std::vector<Value>& operands, const Value& state,
                                           const std::optional<Value>& lengths)>;
  Value recur(const std::string& name, const std::vector<Value>& operands, const Recurrence& advance);
  Value causal_convolution(const Value& x, const std::string& prefix, const std::string& layer);
  Value short_convolution(const Value& x, const std::string& prefix);
  std::vector<Value> delta_net_inputs(const Value& x, const std::string& prefix);
  Value delta_net(const Value& x, const std::string& prefix);

  // feed_forward.cpp
  Value activated(const Value& x) const;
  /// `kind` ends the names of its layers. With `choices`, they are experts.
  Value mlp(const Value& x, const std::string& prefix, const char* kind,
            const std::optional<Value>& choices = std::nullopt);
  Value within_best_groups(const Value& scores);
  Chosen route(const Value& logits, const std::string& prefix);
  Value experts(const Value& x, const Value& logits, const std::string& prefix);
  Value feed_forward(const Value& x, const Value& residual, const std::string& prefix);

  struct Cache {
    CacheTensor tensor;
    Value state;
    Value latest;  ///< After what has been written so far.
  };

  const Config& config_;
  const Capacity& capacity_;
  const Numerics& numerics_;
  const StepSizes<Dim> sizes_;
  const std::vector<LayerConfig> layers_;
  Graph graph_;
  Weights weights_;
  const Value tokens_;
  const Value segments_;
  /// For each pool of pages.
  std::vector<Value> row_pages_;
  std::vector<Value> segment_pages_;
  std::map<std::string, Cache> caches_;
};

/// Cuts the last axis in two, the first of which has `count` elements.
inline Value split_last(const Value& x, Int count) {
  std::vector<Dim> shape = x.shape();
  shape.push_back(shape.back() / count);
  shape.end()[-2] = count;
  return reshape(x, shape);
}

/// [tokens, heads, width] becomes [tokens, heads * width].
inline Value join_heads(const Value& x) { return reshape(x, {extent(x, 0), extent(x, 1) * extent(x, 2)}); }

/// Along the last axis.
inline std::vector<Value> cut_into(const Value& x, const Ints& sizes) {
  std::vector<Value> parts;
  for (Int start = 0; const Int size : sizes) parts.push_back(narrow(x, -1, std::exchange(start, start + size), size));
  return parts;
}

}  // namespace ferrule::llm
