// libFuzzer's entry for each reader of files. A reader may refuse its input with an error that names a cause, and
// anything else is a finding. `seeds.py` writes the inputs to start from.
#include <sys/mman.h>
#include <unistd.h>

#include <typeinfo>

#include "artifact/storage.hpp"
#include "import/gguf.hpp"
#include "loader/source.hpp"
#include "runtime/format/checksum.hpp"
#include "runtime/format/constants.hpp"

namespace ferrule {
namespace {

/// The readers map their files.
std::string as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return fmt::format("/proc/self/fd/{}", file);
}

void touch(const Tensor& tensor) { runtime::hash_of(raw_bytes(tensor)); }

void read_model(const std::string& bytes) { detail::LoadedSource(std::as_bytes(std::span(bytes)), {}).import(); }

void read_constants(std::string_view bytes) {
  static runtime::Package package = artifact::read_package(FIXTURES "/artifact-1/lookup/model.bc");
  runtime::Plan plan = package.plans.front();
  package.constants.name = as_file(bytes);
  attach_constants(plan, package.constants, runtime::FileSystem::folder(""), 1);
  for_each_constant(plan, [](runtime::Constant& constant) { touch(constant.value); });
}

void read_as(std::string_view reader, const std::string& bytes) {
  if (reader == "onnx") read_model(bytes);
  if (reader == "mlir") read_model("module {" + bytes);
  if (reader == "stablehlo") read_model("// stablehlo.\n" + bytes);
  if (reader == "text") read_model("ferrule 1 " + bytes);
  if (reader == "constants") read_constants(bytes);
  if (reader != "gguf") return;
  for (const auto& [name, entry] : gguf::read(as_file(bytes)).tensors) touch(entry.data);
}

}  // namespace
}  // namespace ferrule

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    ferrule::read_as(READER, {data, size});
  } catch (const ferrule::Error& error) {
    if (typeid(error) == typeid(ferrule::Error)) throw;
  }
  return 0;
}
