#include "codegen/cuda/tuner.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <sstream>

#include "runtime/backend.hpp"
#include "runtime/kernel_cache.hpp"

namespace ferrule::cuda {

namespace {

std::size_t candidates_for(const CompileOptions& options) {
  constexpr std::array<std::size_t, 5> by_level{1, 4, 8, 16, 16};
  constexpr std::array level_by_effort{0, 0, 2, 3};
  const int level = options.autotune_level() >= 0 ? options.autotune_level() : level_by_effort.at(options.effort());
  return options.exhaustive_tiling_search() ? INT32_MAX : by_level.at(level);
}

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

class TimingTuner final : public Tuner {
 public:
  explicit TimingTuner(const CompileOptions& options)
      : candidates_(candidates_for(options)),
        checks_results_(options.autotune_level() == 4),
        is_verbose_(options.verbose()),
        cache_(options) {}

  Choice choose(const Gpu& gpu, const LoadedKernel& kernel, std::vector<Choice> choices, std::span<const Int> sizes,
                Launch launch, const Tensor& output, Handle stream) const override {
    std::string code;
    for (const Schedule& schedule : kernel.schedules) code += schedule.cubin;
    choices.resize(std::min(choices.size(), candidates_));
    const std::string key =
        fmt::format("tuning {} {} {} {}", gpu.name, runtime::content_hash(code), sizes, checks_results_);
    const std::scoped_lock lock(mutex_);
    std::string& result = results_[key];
    if (result.empty()) result = cache_.find(key).value_or("");
    Choice best = choices.front();
    std::size_t tried = 0;
    std::istringstream(result) >> tried >> best.schedule >> best.split;
    if (tried >= choices.size()) return best;

    double least = INFINITY;
    std::optional<Tensor> expected;
    std::string log;
    for (const Choice& choice : choices) {
      configure(launch, kernel, choice, sizes);
      const double seconds = std::min(seconds_for(gpu, launch, stream), seconds_for(gpu, launch, stream));
      const auto& [rows, columns, stages] = kernel.schedules[choice.schedule].tiling;
      log += fmt::format(" {}x{}x{}/{}={:.2f}", rows, columns, stages, choice.split, seconds * 1e6);
      if (checks_results_) {
        const Tensor computed = gpu.transfer(output, {}, stream);
        ensure(agree(expected.value_or(computed), computed), "two tilings of a product disagree:" + log);
        expected = expected.value_or(computed);
      }
      if (seconds < least) best = choice;
      least = std::min(least, seconds);
    }
    if (is_verbose_) {
      Ints extents;
      for (const Expr& extent : kernel.kernel.extents) extents.push_back(runtime::evaluate_for(extent, sizes));
      fmt::print(stderr, "ferrule: tuned {}, in microseconds:{}\n", extents, log);
    }
    result = fmt::format("{} {} {}", choices.size(), best.schedule, best.split);
    cache_.keep(key, result);
    return best;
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
  const runtime::KernelCache cache_;
  mutable std::mutex mutex_;
  /// For the layers that repeat. Each says how many candidates it was chosen from.
  mutable std::map<std::string, std::string> results_;
};

}  // namespace

Breadth breadth_for(const CompileOptions& options) {
  const std::size_t candidates = candidates_for(options);
  return candidates > 4 ? Breadth::all : candidates == 1 && options.effort() == 0 ? Breadth::one : Breadth::few;
}

std::shared_ptr<const Tuner> make_tuner(const CompileOptions& options) {
  return candidates_for(options) > 1 ? std::make_shared<TimingTuner>(options) : nullptr;
}

}  // namespace ferrule::cuda
