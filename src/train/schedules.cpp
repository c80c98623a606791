#include <cmath>
#include <numbers>

#include "base/check.hpp"
#include "ferrule/train.hpp"

namespace ferrule::train {
namespace {

/// `remaining` takes the share of the decay that has passed to the share of the height that is left.
Schedule rise_and_fall(double peak, std::int64_t total, std::int64_t warmup, double last, double (*remaining)(double)) {
  if (warmup < 0 || total <= warmup)
    fail<OptionError>("a schedule needs 0 <= warmup < total, not {} and {}", warmup, total);
  return [=](std::int64_t step) {
    if (step < warmup) return peak * static_cast<double>(step + 1) / static_cast<double>(warmup);
    return last + (peak - last) * remaining(std::min(
                                      static_cast<double>(step - warmup) / static_cast<double>(total - warmup), 1.0));
  };
}

}  // namespace

Schedule cosine_schedule(double peak, std::int64_t total, std::int64_t warmup, double last) {
  return rise_and_fall(peak, total, warmup, last,
                       [](double passed) { return (1 + std::cos(std::numbers::pi * passed)) / 2; });
}

Schedule linear_schedule(double peak, std::int64_t total, std::int64_t warmup, double last) {
  return rise_and_fall(peak, total, warmup, last, [](double passed) { return 1 - passed; });
}

Schedule step_schedule(double first, std::int64_t interval, double factor) {
  if (interval < 1) fail<OptionError>("a schedule's interval must be at least 1, not {}", interval);
  return [=](std::int64_t step) {
    const std::int64_t drops = step / interval;
    return first * std::pow(factor, drops);
  };
}

}  // namespace ferrule::train
