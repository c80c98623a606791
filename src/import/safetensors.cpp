#include "import/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "base/number.hpp"

namespace ferrule::safetensors {
namespace {

using Json = nlohmann::json;

// The format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;

const std::map<std::string, DType> types{
    {"BOOL", DType::boolean}, {"I8", DType::i8},          {"I16", DType::i16},       {"I32", DType::i32},
    {"I64", DType::i64},      {"U8", DType::u8},          {"U16", DType::u16},       {"U32", DType::u32},
    {"U64", DType::u64},      {"F16", DType::f16},        {"BF16", DType::bf16},     {"F32", DType::f32},
    {"F64", DType::f64},      {"F8_E4M3", DType::f8e4m3}, {"F8_E8M0", DType::f8e8m0}};

Tensor tensor_in(const Bytes& data, const std::string& name, const Json& entry) {
  const std::string type = entry.at("dtype");
  if (!types.contains(type)) fail("the tensor '{}' has the type {}, which is not supported", name, type);
  const Ints shape = entry.at("shape");
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<Int, Int>>();
  auto bytes = static_cast<double>(size_of(types.at(type)));
  for (const Int extent : shape) bytes *= static_cast<double>(extent);
  if (begin < 0 || end < begin || bytes != static_cast<double>(end - begin) ||
      std::ranges::any_of(shape, [](Int extent) { return extent < 0; })) {
    fail("it is inconsistent: the tensor '{}' is {}{}, and lies from byte {} to {}", name, type, shape, begin, end);
  }
  if (end > std::ssize(data.span))
    fail("it is truncated: the tensor '{}' ends {} bytes after the file does", name, end - std::ssize(data.span));
  return {types.at(type), shape, const_cast<std::byte*>(data.span.data() + begin), data.owner};
}

}  // namespace

File read(const std::filesystem::path& path) {
  const Bytes bytes = map_file(path);
  try {
    if (is_git_lfs_pointer(bytes.text()))
      fail("it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`");
    std::uint64_t length = max_header_bytes;
    if (bytes.span.size() >= sizeof length) std::memcpy(&length, bytes.span.data(), sizeof length);
    if (length >= max_header_bytes || length + sizeof length > bytes.span.size())
      fail("it is truncated, or is not a safetensors file");
    const Bytes data{bytes.span.subspan(sizeof length + length), bytes.owner};
    const Json header = Json::parse(bytes.text().substr(sizeof length, length));
    File file;
    for (const auto& [name, entry] : header.items()) {
      if (name != "__metadata__") file.tensors[name] = tensor_in(data, name, entry);
      if (name == "__metadata__" && !entry.is_null()) entry.get_to(file.metadata);
    }
    return file;
  } catch (const Json::exception& error) {
    fail("{}: its header is damaged: {}", path.string(), error.what());
  } catch (const ModelError& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string header_of(const File& file) {
  Json header{{"__metadata__", file.metadata}};
  for (std::size_t end = 0; const auto& [name, tensor] : file.tensors) {
    const auto type =
        std::ranges::find_if(types, [dtype = tensor.dtype()](const auto& entry) { return entry.second == dtype; });
    if (type == types.end()) fail("safetensors cannot hold '{}', which is {}", name, name_of(tensor.dtype()));
    header[name] = {{"dtype", type->first}, {"shape", tensor.shape()}, {"data_offsets", {end, end + tensor.bytes()}}};
    end += tensor.bytes();
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize(round_up(text.size(), 8), ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace ferrule::safetensors
