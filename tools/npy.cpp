#include "npy.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>

#include "ferrule/error.hpp"
#include "zip.hpp"

namespace ferrule::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::size_t header_alignment = 64;

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr std::array<TypeCode, 12> type_codes{{
    {"|b1", DType::boolean},
    {"|i1", DType::i8},
    {"<i2", DType::i16},
    {"<i4", DType::i32},
    {"<i8", DType::i64},
    {"|u1", DType::u8},
    {"<u2", DType::u16},
    {"<u4", DType::u32},
    {"<u8", DType::u64},
    {"<f2", DType::f16},
    {"<f4", DType::f32},
    {"<f8", DType::f64},
}};

std::string code_of(DType dtype) {
  const auto* found = std::ranges::find(type_codes, dtype, &TypeCode::dtype);
  return found != type_codes.end() ? std::string(found->code) : fmt::format("|V{}", size_of(dtype));
}

DType dtype_of(std::string_view code, DType expected) {
  const auto* found = std::ranges::find(type_codes, code, &TypeCode::code);
  if (found != type_codes.end()) return found->dtype;
  if (code.starts_with('>')) throw InputError("its elements are big-endian; save them as little-endian");
  if (!code.empty() && code.substr(1) == code_of(expected).substr(1)) return expected;
  throw InputError(fmt::format("its elements have NumPy type '{}', which is not a number type that Ferrule has", code));
}

/// The text between `open` and `close` that follows `key` in the header, which is a Python dictionary.
std::string_view field(std::string_view header, std::string_view key, char open, char close) {
  const std::size_t begin = header.find(open, header.find(':', header.find(key)));
  const std::size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
  if (end == std::string_view::npos) throw InputError(fmt::format("its header has no '{}'", key));
  return header.substr(begin + 1, end - begin - 1);
}

std::vector<std::int64_t> parse_shape(std::string_view text) {
  std::vector<std::int64_t> shape;
  for (std::size_t at = 0; (at = text.find_first_not_of(", ", at)) != std::string_view::npos;) {
    std::int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), size);
    if (error != std::errc() || size < 0) throw InputError(fmt::format("its shape ({}) is not valid", text));
    shape.push_back(size);
    at = static_cast<std::size_t>(end - text.data());
  }
  return shape;
}

std::string read_header(std::istream& file, std::uintmax_t file_size) {
  std::array<char, magic.size() + 2> opening{};
  file.read(opening.data(), opening.size());
  if (std::string_view(opening.data(), magic.size()) != magic) throw InputError("it is not a .npy file");
  const bool is_version_1 = opening[magic.size()] == 1;
  std::uint32_t length = 0;
  file.read(reinterpret_cast<char*>(&length), is_version_1 ? 2 : 4);
  std::string header(std::min<std::uintmax_t>(length, file_size), ' ');
  if (!file.read(header.data(), static_cast<std::streamsize>(header.size()))) throw InputError("it is truncated");
  return header;
}

/// `source` holds its elements with the first axis varying fastest.
Tensor from_column_major(const Tensor& source) {
  Tensor result(source.dtype(), source.shape());
  const auto width = static_cast<std::int64_t>(size_of(source.dtype()));
  for (std::int64_t from = 0, count = source.size(); from < count; ++from) {
    std::int64_t to = 0;
    std::int64_t rest = from;
    for (const std::int64_t size : source.shape()) {
      to = to * size + rest % size;
      rest /= size;
    }
    std::copy_n(static_cast<const char*>(source.data()) + from * width, width,
                static_cast<char*>(result.data()) + to * width);
  }
  return result;
}

Tensor read_array(std::istream& file, std::uintmax_t file_size, DType expected) {
  const std::string header = read_header(file, file_size);
  const DType dtype = dtype_of(field(header, "descr", '\'', '\''), expected);
  const std::vector<std::int64_t> shape = parse_shape(field(header, "shape", '(', ')'));
  auto bytes = static_cast<double>(size_of(dtype));  // A damaged shape could overflow an integer.
  for (const std::int64_t size : shape) bytes *= static_cast<double>(size);
  if (bytes > static_cast<double>(file_size)) throw InputError("it is truncated");

  const Tensor tensor(dtype, shape);
  if (!file.read(static_cast<char*>(tensor.data()), static_cast<std::streamsize>(tensor.bytes()))) {
    throw InputError("it is truncated");
  }
  return field(header, "fortran_order", ' ', ',') == "True" ? from_column_major(tensor) : tensor;
}

/// Calls `read` with the open file and its size, and names the file in any error.
template <class Read>
auto reading(const std::filesystem::path& path, Read read) {
  try {
    std::error_code error;
    const std::uintmax_t file_size = std::filesystem::file_size(path, error);
    if (error) throw InputError(error.message());
    std::ifstream file(path, std::ios::binary);
    if (!file) throw InputError(std::strerror(errno));
    return read(file, file_size);
  } catch (const InputError& error) {
    throw InputError(fmt::format("cannot read {}: {}", path.string(), error.what()));
  }
}

}  // namespace

Tensor read_npy(const std::filesystem::path& path, DType expected) {
  return reading(path, [&](std::istream& file, std::uintmax_t size) { return read_array(file, size, expected); });
}

std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, const WantedArrays& expected) {
  return reading(path, [&](std::istream& file, std::uintmax_t size) {
    std::string archive(size, '\0');
    file.read(archive.data(), static_cast<std::streamsize>(size));
    std::map<std::string, std::string> entries = unzip(archive);
    std::map<std::string, Tensor> arrays;
    for (auto& [entry, content] : entries) {
      const std::string name = entry.ends_with(".npy") ? entry.substr(0, entry.rfind('.')) : entry;
      const std::optional<DType> dtype = expected(name, entries.size() == 1);
      if (!dtype) continue;
      const std::size_t bytes = content.size();
      std::istringstream stream(std::move(content));
      try {
        arrays[name] = read_array(stream, bytes, *dtype);
      } catch (const InputError& error) {
        throw InputError(fmt::format("array '{}': {}", name, error.what()));
      }
    }
    return arrays;
  });
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", code_of(tensor.dtype()),
                  fmt::join(tensor.shape(), ", "), tensor.shape().size() == 1 ? "," : "");
  const std::size_t used = magic.size() + 4 + header.size() + 1;  // With the version, the length and a newline.
  header.append((header_alignment - used % header_alignment) % header_alignment, ' ').push_back('\n');

  std::ofstream file(path, std::ios::binary);
  file << magic << '\1' << '\0' << static_cast<char>(header.size()) << static_cast<char>(header.size() >> 8) << header;
  file.write(static_cast<const char*>(tensor.data()), static_cast<std::streamsize>(tensor.bytes()));
  file.close();
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

}  // namespace ferrule::cli
