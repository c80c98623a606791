// What generated code assumes of a CPU, and whether this one has it.
#pragma once

#include <string>
#include <vector>

namespace ferrule::runtime {

struct Processor {
  std::string architecture;  ///< "x86_64" or "aarch64".
  /// As LLVM spells them.
  std::string name;
  std::vector<std::string> features;
};

#if defined(__aarch64__)
constexpr const char* this_architecture = "aarch64";
#else
constexpr const char* this_architecture = "x86_64";
#endif

/// False for an extension that kernels could use and this process cannot. Asking about AMX also asks Linux for it.
bool can_use(const std::string& feature);

/// Why code for that processor cannot run here. Empty if it can.
std::string obstacle_to(const Processor& processor);

}  // namespace ferrule::runtime
