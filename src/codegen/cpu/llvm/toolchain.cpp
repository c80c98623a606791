#include "codegen/cpu/llvm/toolchain.hpp"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/AsmParser/Parser.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/RTDyldMemoryManager.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/Memory.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/InstCombine/InstCombine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "base/check.hpp"
#include "codegen/cpu/llvm/masks.hpp"

namespace ferrule::cpu {
namespace {

const llvm::Target& machine_for(const std::string& triple) {
  [[maybe_unused]] static const bool is_registered = [] {
    // LLVM would end the process.
    llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
    return true;
  }();
  std::string error;
  return *llvm::TargetRegistry::lookupTarget(triple, error);
}

std::string features_of(const Target& target) {
  std::string text = target.is_x86() ? "-prefer-256-bit" : "+neon";
  // A processor's name implies features, which a virtual machine may have taken away.
  if (target.is_x86()) text += ",-sse3,-gfni,-amx-tile,-bmi,-bmi2,-lzcnt,-movbe,-tbm";
  // Scalar loads beat the gather instructions on AMD's processors, and on Intel's with the microcode against Downfall.
  if (target.is_x86()) text += ",+prefer-no-gather,+prefer-no-scatter";
  for (const std::string& feature : target.processor.features) text += ",+" + feature;
  return text;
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

/// LLVM is not written for exceptions. One that a failed allocation throws leaves its objects half made, so they are
/// then leaked, and not destroyed.
struct DeleteUnlessThrown {
  int exceptions = std::uncaught_exceptions();
  void operator()(auto* object) const {
    if (std::uncaught_exceptions() == exceptions) delete object;
  }
};
template <class T>
using Owned = std::unique_ptr<T, DeleteUnlessThrown>;

/// One mapping holds all the sections of an object, since its code reaches its constants with 32-bit offsets.
class Memory : public llvm::RTDyldMemoryManager {
  using System = llvm::sys::Memory;

  bool needsToReserveAllocationSpace() override { return true; }
  void reserveAllocationSpace(std::uintptr_t code, llvm::Align code_alignment, std::uintptr_t constants,
                              llvm::Align constant_alignment, std::uintptr_t table, llvm::Align) override {
    // Each size allows for the alignment of its own sections, but they come in any order.
    const std::size_t bytes = code + constants + table + 16 * std::max(code_alignment, constant_alignment).value();
    std::error_code error;
    block_ = llvm::sys::OwningMemoryBlock(
        System::allocateMappedMemory(bytes, nullptr, System::MF_READ | System::MF_WRITE, error));
    if (error) fail<DeviceError>("cannot map memory for code: {}", error.message());
  }

  std::uint8_t* allocateCodeSection(std::uintptr_t bytes, unsigned alignment, unsigned, llvm::StringRef) override {
    const std::size_t start = llvm::alignTo(used_, std::max(alignment, 1U));
    used_ = start + bytes;
    ensure(used_ <= block_.allocatedSize(), "an object is larger than it said");
    return static_cast<std::uint8_t*>(block_.base()) + start;
  }
  std::uint8_t* allocateDataSection(std::uintptr_t bytes, unsigned alignment, unsigned number, llvm::StringRef name,
                                    bool) override {
    return allocateCodeSection(bytes, alignment, number, name);
  }

  bool finalizeMemory(std::string*) override {
    const std::error_code error =
        System::protectMappedMemory(block_.getMemoryBlock(), System::MF_READ | System::MF_EXEC);
    if (error) fail<DeviceError>("cannot make memory executable: {}", error.message());
    return false;
  }

  /// Kernels may call the C library's mathematics, and nothing else.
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

  llvm::sys::OwningMemoryBlock block_;
  std::size_t used_ = 0;
};

}  // namespace

std::string llvm_version() { return LLVM_VERSION_STRING; }

std::string compile_to_object(const std::string& llvm_ir, const Target& target, int opt_level) {
  const std::string triple = target.processor.architecture + "-unknown-linux-gnu";
  const llvm::Target& architecture = machine_for(triple);
  const Owned<llvm::LLVMContext> context(new llvm::LLVMContext);
  llvm::SMDiagnostic diagnostic;
  const Owned<llvm::Module> module(llvm::parseAssemblyString(llvm_ir, diagnostic, *context).release());
  if (!module)
    internal_error(fmt::format("{} in {}", diagnostic.getMessage().str(), diagnostic.getLineContents().str()));
  std::string faults;
  llvm::raw_string_ostream fault_stream(faults);
  ensure(!llvm::verifyModule(*module, &fault_stream), faults);

  const auto level = static_cast<llvm::CodeGenOptLevel>(opt_level);
  const Owned<llvm::TargetMachine> machine(architecture.createTargetMachine(
      triple, target.processor.name, features_of(target), {}, llvm::Reloc::PIC_, llvm::CodeModel::Small, level));
  module->setTargetTriple(triple);
  module->setDataLayout(machine->createDataLayout());

  const auto new_passes = [&] {
    Owned<llvm::legacy::PassManager> passes(new llvm::legacy::PassManager);
    // Without this, passes take the machine to have no masked loads or stores, and split each into scalar branches.
    passes->add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
    return passes;
  };
  const auto cleanup = new_passes();
  add_cleanup(*cleanup, opt_level);
  cleanup->run(*module);
  if (target.is_x86() && !target.has_mask_registers()) hide_computed_masks(*module);

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  const auto passes = new_passes();
  ensure(!machine->addPassesToEmitFile(*passes, stream, nullptr, llvm::CodeGenFileType::ObjectFile),
         "LLVM cannot emit objects");
  passes->run(*module);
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
