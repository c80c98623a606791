#include "codegen/cpu/target.hpp"

#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/X86TargetParser.h>

#include <algorithm>

#include "base/check.hpp"

namespace ferrule::cpu {
namespace {

llvm::StringMap<bool> features_named(const std::string& name) {
  if (name == "host") {
    llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
    for (auto& feature : features) feature.second &= runtime::can_use(feature.first().str());
    return features;
  }
  if (llvm::X86::parseArchX86(name, true) == llvm::X86::CK_None) {
    fail<OptionError>(
        "option 'target' names '{}', which is no processor that Ferrule knows. Try host, x86-64-v3, x86-64-v4, znver4 "
        "or aarch64",
        name);
  }
  llvm::SmallVector<llvm::StringRef> listed;
  llvm::X86::getFeaturesForCPU(name, listed);
  llvm::StringMap<bool> features;
  for (const llvm::StringRef feature : listed) {
    features[feature] = true;
    llvm::X86::updateImpliedFeatures(feature, true, features);
  }
  return features;
}

}  // namespace

Target target_named(const std::string& name) {
  if (name == "aarch64") return target_of({name, "generic"});
  runtime::Processor processor{"x86_64", name == "host" ? llvm::sys::getHostCPUName().str() : name};
  if (processor.name == "generic") processor.name = "x86-64";
  for (const auto& feature : features_named(name)) {
    if (feature.second) processor.features.push_back(feature.first().str());
  }
  std::ranges::sort(processor.features);
  for (const char* needed : {"avx2", "fma", "f16c"}) {
    if (std::ranges::count(processor.features, needed) == 0)
      fail<OptionError>("the target '{}' lacks AVX2, FMA or F16C", name);
  }
  return target_of(processor);
}

Target target_of(const runtime::Processor& processor) {
  if (processor.architecture == "aarch64") return {processor, 4, 32};
  const auto has = [&](auto... features) { return ((std::ranges::count(processor.features, features) > 0) && ...); };
  const bool is_wide = has("avx512f", "avx512bw", "avx512dq", "avx512vl");
  return {.processor = processor,
          .lanes = is_wide ? 16 : 8,
          .registers = is_wide ? 32 : 16,
          .has_bf16_dot = is_wide && has("avx512bf16"),
          .has_byte_dot = has(is_wide ? "avx512vnni" : "avxvnni"),
          .has_matrix_unit = is_wide && has("avx512bf16", "avx512vnni", "amx-tile", "amx-bf16", "amx-int8")};
}

}  // namespace ferrule::cpu
