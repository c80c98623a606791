#include "codegen/tuner.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <sstream>

#include "codegen/kernel_cache.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::codegen {
namespace {

// Tilings add in different orders, so they agree only to rounding.
bool agree(const Tensor& a, const Tensor& b) {
  double difference = 0;
  double size = 0;
  for (Int i = 0, count = a.size(); i < count; ++i) {
    const double x = to_double(element(a, i), a.dtype());
    const double y = to_double(element(b, i), b.dtype());
    if (std::isnan(x) != std::isnan(y)) return false;
    if (!std::isfinite(x) || !std::isfinite(y)) continue;
    difference += (x - y) * (x - y);
    size += x * x;
  }
  return difference <= size * 1e-4;
}

class TimingTuner final : public runtime::Tuner {
 public:
  explicit TimingTuner(const CompileOptions& options)
      : candidates_(tuning_candidates(options)),
        checks_results_(options.autotune_level() == 4),
        is_verbose_(options.verbose()),
        cache_(options) {}

  void tune(runtime::CommandList& commands, std::size_t dispatch, const Ints& extents, const Tensor& output,
            runtime::Stream stream) const override {
    const std::vector<std::string> choices = commands.choices(dispatch);
    const std::string key = fmt::format("fastest choice {} {}", commands.fingerprint(dispatch), checks_results_);
    const std::scoped_lock lock(mutex_);
    std::string& result = results_[key];
    if (result.empty()) result = cache_.find(key).value_or("");
    std::size_t tried = 0;
    std::string name;
    std::istringstream(result) >> tried >> name;
    std::size_t best = std::ranges::find(choices, name) - choices.begin();
    const std::size_t count = std::min(choices.size(), candidates_);
    if (tried >= count && best < choices.size()) return commands.choose(dispatch, best);

    double least = INFINITY;
    std::optional<Tensor> expected;
    std::string log;
    for (std::size_t choice = 0; choice < count; ++choice) {
      commands.choose(dispatch, choice);
      const double seconds = std::min(commands.measure(dispatch, stream), commands.measure(dispatch, stream));
      log += fmt::format(" {}={:.2f}", choices[choice], seconds * 1e6);
      if (checks_results_) {
        const Tensor computed = runtime::on_host(output, stream);
        ensure(agree(expected.value_or(computed), computed), "two tilings of a product disagree:" + log);
        expected = expected.value_or(computed);
      }
      if (seconds < least) best = choice;
      least = std::min(least, seconds);
    }
    if (is_verbose_) fmt::print(stderr, "ferrule: tuned {}, in microseconds:{}\n", extents, log);
    commands.choose(dispatch, best);
    result = fmt::format("{} {}", count, choices[best]);
    cache_.keep(key, result);
  }

  void show_progress(std::size_t done, std::size_t total) const override {
    constexpr std::size_t width = 30;
    if (is_verbose_ || isatty(STDERR_FILENO) == 0) return;
    if (done == total) return fmt::print(stderr, "\r\x1b[K");
    fmt::print(stderr, "\rtuning [{:<{}}] {}/{}", std::string(done * width / total, '#'), width, done, total);
  }

 private:
  const std::size_t candidates_;
  const bool checks_results_;
  const bool is_verbose_;
  const KernelCache cache_;
  mutable std::mutex mutex_;
  /// For the layers that repeat. Each says how many candidates it was chosen from.
  mutable std::map<std::string, std::string> results_;
};

}  // namespace

std::size_t tuning_candidates(const CompileOptions& options) {
  constexpr std::array<std::size_t, 5> by_level{1, 4, 8, 16, 16};
  constexpr std::array level_by_effort{0, 0, 2, 3};
  const int level = options.autotune_level() >= 0 ? options.autotune_level() : level_by_effort.at(options.effort());
  return options.exhaustive_tiling_search() ? INT32_MAX : by_level.at(level);
}

std::shared_ptr<const runtime::Tuner> make_tuner(const CompileOptions& options) {
  return tuning_candidates(options) > 1 ? std::make_shared<TimingTuner>(options) : nullptr;
}

}  // namespace ferrule::codegen
