// What both formats of artifact hold beside their kernels, and its bytes. `docs/artifacts.md` states the format.
#pragma once

#include "runtime/plan.hpp"

namespace ferrule::artifact {

/// Raise it with any change to the fields, to what kernels take, or to how weights are packed for them. `decode` must
/// go on reading every earlier one.
constexpr std::uint32_t format_version = 1;

/// Ties a constants file to its artifact.
struct ConstantsLink {
  std::string name;
  std::uint64_t id = 0;
  Int bytes = 0;
};

struct Package {
  std::string metadata;
  ConstantsLink constants;
  /// The most demanding first. Once decoded, their constants have offsets but no elements, and their kernels no bodies.
  std::vector<runtime::Plan> plans;
  std::vector<std::string> objects;  ///< NATIVE: each CPU function once more, for loading without the system's linker.
  std::uint64_t bitcode_hash = 0;    ///< LLVM_IR.
};

std::uint64_t hash_of(std::string_view bytes);

std::string encode(const Package& package);
/// Throws `ArtifactError` if the bytes are damaged, or of a later version.
Package decode(std::string_view bytes);

}  // namespace ferrule::artifact
