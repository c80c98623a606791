// The commands of the `ferrule` program. Each prints its result, and throws if it fails.
#pragma once

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "ferrule/model.hpp"

namespace ferrule::cli {

/// The call itself is wrong, whatever the files hold.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What every command is given.
struct Call {
  std::filesystem::path model;
  CompileOptions options;
  bool json = false;
  std::filesystem::path constants_dir;
  Names flagged;  ///< The options that were given as flags.

  bool names_artifact() const { return model.extension() == ".so" || model.extension() == ".bc"; }
  /// Loads an artifact, or compiles anything else.
  Model open() const;
};

/// Where the inputs of a run come from.
struct InputFlags {
  std::vector<std::string> files;  ///< NAME=FILE.npy, NAME=FILE.npz or FILE.npz
  std::vector<std::string> dims;   ///< SYMBOL=SIZE
  std::uint32_t seed = 0;
};

struct BenchFlags {
  int warmup = 3;
  int runs = 0;  ///< 0 fills `seconds`.
  double seconds = 2;
  bool profile = false;
  std::filesystem::path trace;
};

struct InspectFlags {
  std::string level = "hir";
  std::string html;  ///< The page to write, if any.
  bool profile = false;
};

/// Saves the outputs in `output_dir`, unless it is empty.
void run_command(const Call& call, const InputFlags& inputs, const std::filesystem::path& output_dir);
void bench_command(const Call& call, const InputFlags& inputs, const BenchFlags& flags);
/// Throws after printing, if compiled code and the reference disagree.
void verify_command(const Call& call, const InputFlags& inputs);
void inspect_command(const Call& call, const InputFlags& inputs, const InspectFlags& flags);
void opt_command(const Call& call, const Names& passes, const Names& pipelines);
void compile_command(const Call& call, const std::filesystem::path& output);
void options_command(const Call& call);
void devices_command(const Call& call);
void cache_stats_command(const Call& call);
void cache_clear_command(const Call& call);

}  // namespace ferrule::cli
