#include "runtime/processor.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ferrule::runtime {

#if defined(__x86_64__)
namespace {

enum Register : std::uint8_t { eax, ebx, ecx, edx };

struct FeatureBit {
  std::string_view name;
  unsigned leaf;
  unsigned subleaf;
  Register in;
  int bit;
};

// Those that LLVM may choose instructions from. The others serve operating systems, and virtual machines hide them.
constexpr unsigned extended = 0x80000001;
constexpr FeatureBit feature_bits[] = {
    {"fma", 1, 0, ecx, 12},          {"movbe", 1, 0, ecx, 22},
    {"popcnt", 1, 0, ecx, 23},       {"avx", 1, 0, ecx, 28},
    {"f16c", 1, 0, ecx, 29},         {"bmi", 7, 0, ebx, 3},
    {"avx2", 7, 0, ebx, 5},          {"bmi2", 7, 0, ebx, 8},
    {"avx512f", 7, 0, ebx, 16},      {"avx512dq", 7, 0, ebx, 17},
    {"avx512ifma", 7, 0, ebx, 21},   {"avx512cd", 7, 0, ebx, 28},
    {"avx512bw", 7, 0, ebx, 30},     {"avx512vl", 7, 0, ebx, 31},
    {"avx512vbmi", 7, 0, ecx, 1},    {"avx512vbmi2", 7, 0, ecx, 6},
    {"gfni", 7, 0, ecx, 8},          {"avx512vnni", 7, 0, ecx, 11},
    {"avx512bitalg", 7, 0, ecx, 12}, {"avx512vpopcntdq", 7, 0, ecx, 14},
    {"amx-bf16", 7, 0, edx, 22},     {"avx512fp16", 7, 0, edx, 23},
    {"amx-tile", 7, 0, edx, 24},     {"amx-int8", 7, 0, edx, 25},
    {"avxvnni", 7, 1, eax, 4},       {"avx512bf16", 7, 1, eax, 5},
    {"avxifma", 7, 1, eax, 23},      {"avxvnniint8", 7, 1, edx, 4},
    {"avxneconvert", 7, 1, edx, 5},  {"avxvnniint16", 7, 1, edx, 10},
    {"lzcnt", extended, 0, ecx, 5},  {"sse4a", extended, 0, ecx, 6},
    {"xop", extended, 0, ecx, 11},   {"fma4", extended, 0, ecx, 16},
    {"tbm", extended, 0, ecx, 21},
};

bool is_set(const FeatureBit& feature) {
  std::array<unsigned, 4> values{};
  return __get_cpuid_count(feature.leaf, feature.subleaf, &values[eax], &values[ebx], &values[ecx], &values[edx]) !=
             0 &&
         (values.at(feature.in) >> feature.bit & 1) != 0;
}

/// Whether the system keeps these classes of registers across a switch of tasks.
bool are_saved(unsigned classes) {
  if (!is_set({"osxsave", 1, 0, ecx, 27})) return false;
  unsigned saved = 0;
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & classes) == classes;
}

bool is_usable(const FeatureBit& feature) {
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  if (!is_set(feature)) return false;
  if (feature.name.starts_with("amx")) return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return !feature.name.starts_with("avx") || are_saved(feature.name.starts_with("avx512") ? 0xe6 : 0x6);
}

}  // namespace

bool can_use(const std::string& feature) {
  // In a virtual machine, each question to the processor takes tens of microseconds.
  static const std::vector<std::string_view> unusable = [] {
    std::vector<std::string_view> names;
    for (const FeatureBit& each : feature_bits) {
      if (!is_usable(each)) names.push_back(each.name);
    }
    return names;
  }();
  return std::ranges::count(unusable, feature) == 0;
}
#else
// Code for AArch64 uses only what all such processors have.
bool can_use(const std::string&) { return true; }
#endif

std::string obstacle_to(const Processor& processor) {
  if (processor.architecture != this_architecture)
    return fmt::format("it is for {}, and this is {}", processor.architecture, this_architecture);
  std::vector<std::string> missing = processor.features;
  std::erase_if(missing, can_use);
  return missing.empty() ? "" : fmt::format("this processor lacks {}", fmt::join(missing, ", "));
}

}  // namespace ferrule::runtime
