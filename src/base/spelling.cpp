#include "base/spelling.hpp"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "base/check.hpp"

namespace ferrule {
namespace {

// A model may have thousands of names, each of any length.
constexpr std::size_t max_listed = 80;
constexpr std::size_t max_compared_letters = 200;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> costs(b.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = costs[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = costs[j];
      costs[j] = std::min({replace, costs[j] + 1, costs[j - 1] + 1});
    }
  }
  return costs.back();
}

}  // namespace

std::string suggestion(std::string_view name, const std::vector<std::string>& known, std::string_view plural) {
  if (known.empty()) return fmt::format("There are no {}", plural);
  const std::string wanted = lower_case(name.substr(0, max_compared_letters));
  const auto distance = [&](std::string_view other) {
    return edit_distance(wanted, lower_case(other.substr(0, max_compared_letters)));
  };
  const std::size_t listed = std::min(known.size(), max_listed);
  return fmt::format("Did you mean '{}'? The {} are: {}{}", std::ranges::min(known, {}, distance), plural,
                     fmt::join(known.begin(), known.begin() + static_cast<std::ptrdiff_t>(listed), ", "),
                     listed < known.size() ? fmt::format(" and {} more", known.size() - listed) : "");
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  std::ranges::transform(lowered, lowered.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return lowered;
}

}  // namespace ferrule
