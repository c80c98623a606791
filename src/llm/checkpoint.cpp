#include "llm/checkpoint.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace ferrule::llm {
namespace {

/// `kept` gives the share of each pair's frequency that is not divided by the factor.
void scale_partly(nn::RopeOptions& rope, double factor, const std::function<double(double pair)>& kept) {
  for (Int pair = 0; pair < rope.rotated / 2; ++pair) {
    const double share = std::clamp(kept(static_cast<double>(pair)), 0.0, 1.0);
    rope.divisors.push_back(1 / (share + (1 - share) / factor));
  }
}

}  // namespace

void scale_linearly(nn::RopeOptions& rope, double factor) {
  scale_partly(rope, factor, [](double) { return 0; });
}

// Pairs that turned often within the old context stay as they are.
void scale_as_llama3(nn::RopeOptions& rope, double factor, double context, double low_turns, double high_turns) {
  scale_partly(rope, factor, [&](double pair) {
    const double turns =
        context * std::pow(rope.base, -2 * pair / static_cast<double>(rope.rotated)) / (2 * std::numbers::pi);
    return (turns - low_turns) / (high_turns - low_turns);
  });
}

// The same idea, with the blend linear in the pair's number, and sharper attention.
void scale_as_yarn(nn::RopeOptions& rope, double factor, double context, double slow_turns, double fast_turns,
                   bool truncates) {
  const auto width = static_cast<double>(rope.rotated);
  const auto pair_with = [&](double turns) {
    return width * std::log(context / (turns * 2 * std::numbers::pi)) / (2 * std::log(rope.base));
  };
  const double first = std::max(truncates ? std::floor(pair_with(fast_turns)) : pair_with(fast_turns), 0.0);
  const double last = std::min(truncates ? std::ceil(pair_with(slow_turns)) : pair_with(slow_turns), width - 1);
  scale_partly(rope, factor, [&](double pair) { return 1 - (pair - first) / (last == first ? 1e-3 : last - first); });
  rope.magnitude = yarn_magnitude(factor);
}

double yarn_magnitude(double factor, double strength) { return factor > 1 ? 1 + 0.1 * strength * std::log(factor) : 1; }

}  // namespace ferrule::llm
