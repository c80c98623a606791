#include "codegen/cpu/llvm/bitcode.hpp"

#include <llvm/AsmParser/Parser.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/IR/Module.h>
#include <llvm/Linker/Linker.h>
#include <llvm/Support/SourceMgr.h>

#include <cstring>

#include "base/check.hpp"
#include "codegen/cpu/llvm/linker.hpp"

namespace ferrule::cpu {
namespace {

// The start of a block with an id that LLVM does not use: an abbreviation of 2 bits, the id in 8, and a width in 4.
constexpr std::uint32_t enter_block = 1 | 100 << 2 | 2 << 10;

std::string word(std::uint32_t value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }

std::size_t padded(std::size_t bytes) { return (bytes + 3) / 4 * 4; }

}  // namespace

std::string to_bitcode(const std::string& architecture, const std::vector<std::string>& functions,
                       std::string_view metadata) {
  llvm::LLVMContext context;
  const auto parsed = [&](const std::string& text) {
    llvm::SMDiagnostic diagnostic;
    auto module = llvm::parseAssemblyString(
        fmt::format("target triple = \"{}-unknown-unknown\"\n{}", architecture, text), diagnostic, context);
    ensure(module != nullptr, diagnostic.getMessage());
    return module;
  };
  const auto whole = parsed(global_bytes("ferrule_metadata", metadata));
  llvm::Linker linker(*whole);
  for (const std::string& function : functions) ensure(!linker.linkInModule(parsed(function)), "two kernels clash");
  std::string bytes;
  llvm::raw_string_ostream stream(bytes);
  llvm::WriteBitcodeToFile(*whole, stream);
  return bytes;
}

// The block ends with the package's size, so that it can be found from the end of the file.
std::string with_package(const std::string& bitcode, std::string_view package) {
  std::string block(package);
  block.resize(padded(package.size()));
  block += word(package.size());
  return bitcode + word(enter_block) + word(block.size() / 4) + block;
}

std::optional<BitcodeParts> parts_of_bitcode(std::string_view file) {
  if (!file.starts_with("BC\xC0\xDE")) return std::nullopt;
  std::uint32_t size = 0;
  std::memcpy(&size, file.end() - sizeof size, sizeof size);
  const std::size_t block = padded(size) + 3 * sizeof size;
  if (block > file.size()) return BitcodeParts{};
  return BitcodeParts{file.substr(0, file.size() - block), file.substr(file.size() - block + 2 * sizeof size, size)};
}

std::vector<std::string> functions_in(std::string_view bitcode, const std::vector<int>& numbers) {
  std::vector<std::string> texts;
  for (const int number : numbers) {
    // A lazy module reads only the body that is linked from it.
    llvm::LLVMContext context;
    auto whole = llvm::getLazyBitcodeModule({bitcode, "artifact"}, context);
    if (!whole) fail<ArtifactError>("LLVM cannot read its code: {}", llvm::toString(whole.takeError()));
    llvm::Module single("kernel", context);
    single.getOrInsertFunction(function_name(number), llvm::Type::getVoidTy(context));
    ensure(!llvm::Linker::linkModules(single, std::move(*whole), llvm::Linker::LinkOnlyNeeded),
           "a kernel cannot be extracted");
    llvm::raw_string_ostream stream(texts.emplace_back());
    single.print(stream, nullptr);
  }
  return texts;
}

}  // namespace ferrule::cpu
