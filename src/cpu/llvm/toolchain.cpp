#include "cpu/llvm/toolchain.hpp"

#include <llvm/AsmParser/Parser.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/ExecutionEngine/SectionMemoryManager.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/X86TargetParser.h>
#include <llvm/Transforms/InstCombine/InstCombine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "base/check.hpp"

namespace ferrule::cpu {
namespace {

constexpr const char* triple = "x86_64-unknown-linux-gnu";

const llvm::Target& x86() {
  static const llvm::Target* const target = [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    std::string error;
    return llvm::TargetRegistry::lookupTarget(triple, error);
  }();
  return *target;
}

// Schedules emit code that is vectorised and unrolled already. What is left is to clean up and to hoist.
void add_cleanup(llvm::legacy::PassManager& passes, int opt_level) {
  passes.add(llvm::createPromoteMemoryToRegisterPass());
  if (opt_level == 0) return;
  passes.add(llvm::createEarlyCSEPass());
  if (opt_level >= 2) passes.add(llvm::createInstructionCombiningPass());
  passes.add(llvm::createCFGSimplificationPass());
  passes.add(llvm::createLICMPass());
  if (opt_level >= 3) passes.add(llvm::createEarlyCSEPass());
}

const llvm::StringMap<bool>& host_features() {
  static const llvm::StringMap<bool> features = [] {
    llvm::StringMap<bool> found = llvm::sys::getHostCPUFeatures();
    // Linux lets a process use AMX only once it has asked.
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    if (found.lookup("amx-tile") && syscall(SYS_arch_prctl, request_permission, tile_data) != 0) {
      for (auto& feature : found) feature.second &= !feature.first().starts_with("amx");
    }
    return found;
  }();
  return features;
}

/// Kernels may call the C library's mathematics, and nothing else.
class Memory : public llvm::SectionMemoryManager {
  std::uint64_t getSymbolAddress(const std::string& name) override {
    const auto address = [](auto* function) { return reinterpret_cast<std::uint64_t>(function); };
    using Unary = double (*)(double);
    using Binary = double (*)(double, double);
    static const std::map<std::string, std::uint64_t> functions{
        {"exp", address(Unary(::exp))},     {"log", address(Unary(::log))},     {"tanh", address(Unary(::tanh))},
        {"erf", address(Unary(::erf))},     {"sin", address(Unary(::sin))},     {"cos", address(Unary(::cos))},
        {"tan", address(Unary(::tan))},     {"asin", address(Unary(::asin))},   {"acos", address(Unary(::acos))},
        {"atan", address(Unary(::atan))},   {"sinh", address(Unary(::sinh))},   {"cosh", address(Unary(::cosh))},
        {"asinh", address(Unary(::asinh))}, {"acosh", address(Unary(::acosh))}, {"atanh", address(Unary(::atanh))},
        {"pow", address(Binary(::pow))},    {"fmod", address(Binary(::fmod))},
    };
    const auto found = functions.find(name.substr(name.find('.') + 1));
    return found == functions.end() ? 0 : found->second;
  }
};

}  // namespace

std::string llvm_version() { return LLVM_VERSION_STRING; }

Target target_named(const std::string& name) {
  const llvm::StringMap<bool>& here = host_features();
  std::map<std::string, bool> features;
  if (name == "host") {
    for (const auto& entry : here) features[entry.first().str()] = entry.second;
  } else if (llvm::X86::parseArchX86(name, true) != llvm::X86::CK_None) {
    llvm::SmallVector<llvm::StringRef> names;
    llvm::X86::getFeaturesForCPU(name, names);
    llvm::StringMap<bool> implied;
    for (const llvm::StringRef feature : names) {
      implied[feature] = true;
      llvm::X86::updateImpliedFeatures(feature, true, implied);
    }
    for (const auto& entry : implied) features[entry.first().str()] = true;
  } else {
    fail<OptionError>("option 'target' is '{}', which is no x86-64 processor. Try host, x86-64-v3, x86-64-v4 or znver4",
                      name);
  }
  const auto has = [&](const char* feature) { return features.contains(feature) && features.at(feature); };
  if (!has("avx2") || !has("fma") || !has("f16c")) fail<OptionError>("the target '{}' lacks AVX2, FMA or F16C", name);

  // A named processor does not list the features that others imply, such as avx512f.
  const bool is_wide = has("avx512bw") && has("avx512dq") && has("avx512vl");
  Target target{.name = name == "host" ? llvm::sys::getHostCPUName().str() : name,
                .features = "-prefer-256-bit",
                .lanes = is_wide ? 16 : 8,
                .registers = is_wide ? 32 : 16,
                .has_bf16_dot = is_wide && has("avx512bf16"),
                .has_byte_dot = has(is_wide ? "avx512vnni" : "avxvnni"),
                .has_matrix_unit = is_wide && has("avx512bf16") && has("avx512vnni") && has("amx-tile") &&
                                   has("amx-bf16") && has("amx-int8"),
                .runs_here = true};
  if (target.name == "generic") target.name = "x86-64";
  for (const auto& [feature, is_on] : features) {
    target.features += (is_on ? ",+" : ",-") + feature;
    // Virtual machines hide system features that no kernel uses.
    const bool is_vector =
        feature.starts_with("avx") || feature.starts_with("amx") || feature == "gfni" || feature == "sse4a";
    if (is_on && is_vector && !here.lookup(feature)) target.runs_here = false;
  }
  return target;
}

std::string compile_to_object(const std::string& llvm_ir, const Target& target, int opt_level) {
  llvm::LLVMContext context;
  llvm::SMDiagnostic diagnostic;
  const auto module = llvm::parseAssemblyString(llvm_ir, diagnostic, context);
  if (!module)
    internal_error(fmt::format("{} in {}", diagnostic.getMessage().str(), diagnostic.getLineContents().str()));
  std::string faults;
  llvm::raw_string_ostream fault_stream(faults);
  ensure(!llvm::verifyModule(*module, &fault_stream), faults);

  const auto level = static_cast<llvm::CodeGenOptLevel>(opt_level);
  const std::unique_ptr<llvm::TargetMachine> machine(x86().createTargetMachine(
      triple, target.name, target.features, {}, llvm::Reloc::PIC_, llvm::CodeModel::Small, level));
  module->setTargetTriple(triple);
  module->setDataLayout(machine->createDataLayout());

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  llvm::legacy::PassManager passes;
  add_cleanup(passes, opt_level);
  ensure(!machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::ObjectFile),
         "LLVM cannot emit objects");
  passes.run(*module);
  return std::string(object);
}

struct Library::Jit {
  std::vector<std::unique_ptr<Memory>> memories;
};

Library::Library() : jit_(std::make_unique<Jit>()) {}
Library::~Library() = default;

void* Library::load(const std::string& object, const std::string& name) {
  auto file = llvm::object::ObjectFile::createObjectFile(llvm::MemoryBufferRef(object, name));
  if (!file) internal_error(llvm::toString(file.takeError()));
  Memory& memory = *jit_->memories.emplace_back(std::make_unique<Memory>());
  llvm::RuntimeDyld linker(memory, memory);
  linker.loadObject(**file);
  linker.finalizeWithMemoryManagerLocking();
  if (linker.hasError()) internal_error(linker.getErrorString().str());
  return linker.getSymbolLocalAddress(name);
}

}  // namespace ferrule::cpu
