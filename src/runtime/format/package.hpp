// What both formats of artifact hold beside their kernels, and its bytes. `docs/artifacts.md` states the format.
#pragma once

#include "runtime/plan.hpp"

namespace ferrule::runtime {

/// Raise it with a change that an older reader must not overlook: to the meaning of a field, to what kernels take, or
/// to how weights are packed for them. Every earlier version then needs a reader in `src/artifact`.
constexpr std::uint32_t format_version = 2;

/// Ties a constants file to its artifact.
struct ConstantsLink {
  std::string name;
  std::uint64_t id = 0;
  Int bytes = 0;
  std::optional<std::uint64_t> checksum;  ///< Of the whole file, if the artifact has one.
};

struct Package {
  std::string metadata;
  ConstantsLink constants;
  /// The most demanding first. Once decoded, their constants have offsets but no elements.
  std::vector<Plan> plans;
  std::vector<std::string> objects;  ///< NATIVE: each CPU function once more, for loading without the system's linker.
  std::uint64_t bitcode_hash = 0;    ///< LLVM_IR.
};

std::string encode(Package& package);

struct Envelope {
  std::uint32_t version;
  std::string_view content;
};
/// Throws `ArtifactError` if the bytes are damaged, or of a later version.
Envelope open_envelope(std::string_view bytes);
/// For the content of the current version.
Package decode(std::string_view content);

}  // namespace ferrule::runtime
