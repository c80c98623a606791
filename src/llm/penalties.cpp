#include "llm/penalties.hpp"

namespace ferrule::llm {

Penalties::Penalties(const Sampling& sampling, Int window, const Tokens& prompt)
    : repetition_(sampling.repetition_penalty.value_or(1)),
      presence_(sampling.presence_penalty),
      frequency_(sampling.frequency_penalty),
      window_(window) {
  for (const auto& [token, bias] : sampling.logit_bias) entries_[token].bias = bias;
  for (const Int token : prompt) add(token, 0);
}

void Penalties::add(Int token, Int generated) {
  const Int position = length_++;
  if (repetition_ == 1 && (generated == 0 || (presence_ == 0 && frequency_ == 0))) return;
  Entry& entry = entries_[token];
  entry.latest = position;
  entry.generated += generated;
}

void Penalties::append_to(Ints& adjusted, std::vector<float>& adjustments, Int start) const {
  const Int earliest = window_ > 0 ? std::max<Int>(length_ - window_, 0) : 0;
  for (const auto& [token, entry] : entries_) {
    const double penalty = entry.generated > 0 ? presence_ + frequency_ * static_cast<double>(entry.generated) : 0;
    adjusted.push_back(start + token);
    adjustments.push_back(static_cast<float>(entry.latest >= earliest ? repetition_ : 1));
    adjustments.push_back(static_cast<float>(entry.bias - penalty));
  }
}

}  // namespace ferrule::llm
