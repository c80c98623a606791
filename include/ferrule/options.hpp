#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/tensor.hpp"

namespace ferrule {

/// The type that products run in and activations are stored in. Inputs and outputs keep their types.
enum class Precision : std::uint8_t { f32, f16, bf16 };

using DimBinding = std::map<std::string, std::int64_t>;

/// One row of the options table.
struct OptionInfo {
  std::string name;
  std::string type;
  std::string default_text;
  std::string variable;  ///< The environment variable that `apply_env` reads.
  std::string help;
  bool is_switch = false;  ///< On a command line it needs no value.
};

/// How to compile. Setters check their value, throw `OptionError`, and chain.
class FERRULE_API CompileOptions {
 public:
  /// The defaults.
  CompileOptions();
  static CompileOptions baseline() { return {}; }
  static CompileOptions from_env() { return baseline().apply_env(); }
  static std::vector<OptionInfo> table();

  /// Overlays the `FERRULE_UPPER_CASE` variables.
  CompileOptions& apply_env();
  /// Overlays the members of a JSON object.
  CompileOptions& apply_json(std::string_view json);
  /// Sets one option from text, as a flag or a variable gives it.
  CompileOptions& set(std::string_view name, std::string_view text);
  /// Every option, as a JSON object that `apply_json` accepts.
  std::string to_json() const;

  /// "cpu", "cuda" or "cuda:N".
  CompileOptions& device(std::string_view name);
  Device device() const { return device_; }
  /// "host", or a processor such as "x86-64-v3" or "sm_90".
  CompileOptions& target(std::string_view name);
  const std::string& target() const { return target_; }
  /// 0 uses every core that the process is allowed.
  CompileOptions& threads(int count);
  int threads() const { return threads_; }
  CompileOptions& precision(Precision value);
  Precision precision() const { return precision_; }
  CompileOptions& opt_level(int level);
  int opt_level() const { return opt_level_; }
  /// 0 compiles fastest, 1 is balanced, 2 times a shortlist of tilings, and 3 searches widely.
  CompileOptions& effort(int level);
  int effort() const { return effort_; }
  /// 0 trusts estimates, 1 to 3 time more and more tilings, and 4 also checks their results. -1 follows `effort`.
  CompileOptions& autotune_level(int level);
  int autotune_level() const { return autotune_level_; }
  CompileOptions& exhaustive_tiling_search(bool on);
  bool exhaustive_tiling_search() const { return exhaustive_tiling_search_; }
  CompileOptions& disable_device_graph(bool on);
  bool disable_device_graph() const { return disable_device_graph_; }
  CompileOptions& verbose(bool on);
  bool verbose() const { return verbose_; }
  CompileOptions& dim_binding(DimBinding sizes);
  const DimBinding& dim_binding() const { return dim_binding_; }
  /// Loops of at most this known length become straight-line code.
  CompileOptions& scan_unroll_max_length(std::uint32_t length);
  std::uint32_t scan_unroll_max_length() const { return scan_unroll_max_length_; }
  /// Empty turns the cache on disk off.
  CompileOptions& cache_dir(std::string path);
  const std::string& cache_dir() const { return cache_dir_; }

 private:
  Device device_;
  std::string target_;
  int threads_{};
  Precision precision_{};
  int opt_level_{};
  int effort_{};
  int autotune_level_{};
  bool exhaustive_tiling_search_{};
  bool disable_device_graph_{};
  bool verbose_{};
  DimBinding dim_binding_;
  std::uint32_t scan_unroll_max_length_{};
  std::string cache_dir_;
};

}  // namespace ferrule
