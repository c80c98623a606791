#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/tensor.hpp"

namespace ferrule {

using Names = std::vector<std::string>;
using DimBinding = std::map<std::string, std::int64_t>;

enum class Precision : std::uint8_t { f32, f16, bf16, tf32 };
enum class Direction : std::uint8_t { up, down, none };
enum class FusionTarget : std::uint8_t { device, cpu, cuda };
/// `standard` is spelled "default" in text.
enum class BlockSpecialization : std::uint8_t { standard, fused_transformer_layer, unfused_primitives };
enum class Dispatch : std::uint8_t { prefer_native, force_common, force_native };

/// `automatic`, spelled "auto" in text, is `native` for a name that ends in ".so", and otherwise `llvm_ir`.
enum class OutputMode : std::uint8_t { automatic, llvm_ir, native };

/// The types, among f32, f16 and bf16, that f32 values are stored in. Each field wins over those above it.
struct Policy {
  enum class Preset : std::uint8_t {
    none,
    always_f32,
    always_f16,
    auto_mixed,
    auto_mixed_bf16,
    auto_mixed_conservative
  };
  Preset preset = Preset::none;
  std::optional<DType> compute;
  std::optional<DType> reduction;
  std::optional<DType> elementwise;
  std::optional<DType> movement;
  std::map<std::string, DType> ops;
  std::map<std::string, DType> nodes;
};

/// With no format at all, nothing is quantized.
struct ScaledQuant {
  enum class Layout : std::uint8_t { per_tensor, per_row, mx, nvfp4 };
  std::string format;
  std::optional<Layout> layout;  ///< By default `per_row` with int8, and otherwise `per_tensor`.
  std::string lhs_format;        ///< Wins over `format`.
  std::string rhs_format;
};

struct Rng {
  enum class Backend : std::uint8_t { philox, ort, zero };
  Backend backend = Backend::philox;
  std::uint32_t seed = 42;
};

struct FusionOptions {
  bool skip_fusion = false;         ///< Every op gets a kernel of its own.
  bool elementwise_regions = true;  ///< Chains of elementwise ops share a kernel.
  bool region_prologue = true;      ///< A nearest 2x resize is read in place.
  bool batch_regions = true;        ///< Equal chains on batch slices write straight into their concatenation...
  bool batch_single_kernel = true;  ///< ...in one launch.
  int max_steps = 0;                ///< Ops in one kernel. 0 leaves it to the compiler.
  int max_inputs = 0;               ///< Tensors that one kernel reads. 0 is no limit.
};

/// Passes by name, or a preset such as "all". Empty turns them all off.
struct Passes {
  Names names;
};

/// Quantized blocks along a tensor's last axis, as a GGUF file holds them.
struct PackedBlocks {
  // clang-format off
  enum class Format : std::uint8_t {
    q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs,
    iq1_m, iq1_s, tq2_0, tq1_0, q2_0, q1_0, mxfp4, nvfp4
  };
  // clang-format on
  Format format = Format::q8_0;
  Tensor data;  ///< Bytes, as u8.

  /// In either letter case. Throws `OptionError` with the accepted names.
  FERRULE_API static Format format_named(std::string_view name);
};

/// The elements are shared with the caller until a compile copies them.
using ParamBindings = std::map<std::string, Tensor>;
using QuantParamBindings = std::map<std::string, PackedBlocks>;

/// One row of the options table.
struct OptionInfo {
  std::string name;
  std::string type;
  std::string default_text;
  Names aliases;
  std::string variable;  ///< The environment variable that `apply_env` reads.
  std::string help;
  bool is_switch = false;  ///< On a command line it needs no value.
  bool is_in_cache_key = false;
};

/// How to compile. Each row of `options.def` is a getter, and a setter that chains or throws `OptionError`.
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
  /// One option's value.
  std::string to_json(std::string_view name) const;

  CompileOptions& device(std::string_view name) { return set("device", name); }
#define FERRULE_OPTION(name, Type, ...) \
  CompileOptions& name(Type value);     \
  const Type& name() const;
#include "ferrule/options.def"
#undef FERRULE_OPTION

  /// Hidden, so that a new option breaks no program that is already built.
  struct Values;

 private:
  std::shared_ptr<const Values> values_;
};

}  // namespace ferrule
