#include "import/gguf.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/check.hpp"
#include "base/memory.hpp"

namespace ferrule::gguf {
namespace {

using Json = nlohmann::json;

constexpr int max_nesting = 4;
constexpr std::uint32_t max_axes = 4;
// Ten times what the largest vocabularies take.
constexpr Int max_metadata_values = Int{1} << 24;

// By their numbers in the file.
const std::map<std::uint32_t, DType> float_types{
    {0, DType::f32}, {1, DType::f16}, {30, DType::bf16}, {43, DType::f8e4m3}};
const std::map<std::uint32_t, const char*> block_types{
    {2, "q4_0"},    {3, "q4_1"},   {6, "q5_0"},   {7, "q5_1"},     {8, "q8_0"},    {10, "q2_k"},    {11, "q3_k"},
    {12, "q4_k"},   {13, "q5_k"},  {14, "q6_k"},  {16, "iq2_xxs"}, {17, "iq2_xs"}, {18, "iq3_xxs"}, {19, "iq1_s"},
    {20, "iq4_nl"}, {21, "iq3_s"}, {22, "iq2_s"}, {23, "iq4_xs"},  {29, "iq1_m"},  {34, "tq1_0"},   {35, "tq2_0"},
    {39, "mxfp4"},  {40, "nvfp4"}, {41, "q1_0"},  {42, "q2_0"}};
const std::map<std::uint32_t, std::string_view> other_types{{9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"},
                                                            {26, "I32"}, {27, "I64"},  {28, "F64"}};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::size_t bytes_left() const { return rest_.size(); }

  template <class T>
  T number() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(number<std::uint64_t>())); }

  Json value(std::uint32_t type, int depth = 0) {
    if (++values_ > max_metadata_values) fail("its metadata has more than {} values", max_metadata_values);
    switch (type) {
      case 0: return number<std::uint8_t>();
      case 1: return number<std::int8_t>();
      case 2: return number<std::uint16_t>();
      case 3: return number<std::int16_t>();
      case 4: return number<std::uint32_t>();
      case 5: return number<std::int32_t>();
      case 6: return number<float>();
      case 7: return number<std::uint8_t>() != 0;
      case 8: return text();
      case 9: return list(depth + 1);
      case 10: return number<std::uint64_t>();
      case 11: return number<std::int64_t>();
      case 12: return number<double>();
      default: fail("it is damaged: a metadata value has the unknown type {}", type);
    }
  }

 private:
  Json list(int depth) {
    if (depth > max_nesting) fail("its metadata nests lists more than {} deep", max_nesting);
    const auto type = number<std::uint32_t>();
    const auto count = number<std::uint64_t>();
    if (count > rest_.size()) fail_truncated();
    Json items = Json::array();
    while (items.size() < count) items.push_back(value(type, depth));
    return items;
  }

  [[noreturn]] static void fail_truncated() {
    fail("it is truncated, or damaged: its header does not fit in the file");
  }
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail_truncated();
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view rest_;
  Int values_ = 0;
};

struct Listed {
  std::string name;
  Ints shape;
  std::uint32_t type;
  std::uint64_t offset;
};

Entry entry_for(const Listed& listed, const Bytes& data) {
  const auto& [name, shape, type, offset] = listed;
  double elements = 1;
  for (const Int extent : shape) {
    if (extent <= 0) fail("the tensor '{}' has the impossible shape {}", name, shape);
    elements *= static_cast<double>(extent);
  }
  Entry entry{shape};
  double bytes = 0;
  if (float_types.contains(type)) {
    bytes = elements * static_cast<double>(size_of(float_types.at(type)));
  } else if (block_types.contains(type)) {
    const BlockFormat& format = entry.format.emplace(block_format_named(block_types.at(type)));
    if (shape.empty() || shape.back() % format.size != 0)
      fail("the tensor '{}' is {}, and {} needs rows of a multiple of {}", name, shape, format.name, format.size);
    bytes = elements / format.size * format.file_bytes;
  } else {
    std::vector<std::string_view> known{"f32", "f16", "bf16", "f8_e4m3"};
    for (const BlockFormat& format : gguf_formats()) known.push_back(format.name);
    fail("the tensor '{}' has the quantization type {}, which is not supported. These are: {}", name,
         other_types.contains(type) ? std::string(other_types.at(type)) : std::to_string(type), fmt::join(known, ", "));
  }
  if (const double missing = static_cast<double>(offset) + bytes - static_cast<double>(data.span.size()); missing > 0) {
    fail("it is truncated: the tensor '{}' ends {:.0f} bytes after the file does", name, missing);
  }
  void* start = const_cast<std::byte*>(data.span.data() + offset);
  entry.data = entry.format ? Tensor(DType::u8, {static_cast<Int>(bytes)}, start, data.owner)
                            : Tensor(float_types.at(type), shape, start, data.owner);
  return entry;
}

Int count_in(const Json& metadata, const char* key, Int otherwise) {
  if (!metadata.contains(key)) return otherwise;
  if (!metadata[key].is_number_integer() || metadata[key].get<Int>() < 0) fail("its '{}' is not a count", key);
  return metadata[key];
}

File parse(const Bytes& bytes) {
  if (is_git_lfs_pointer(bytes.text())) fail("it is a Git LFS pointer, not the model. Fetch that with `git lfs pull`");
  if (!bytes.text().starts_with("GGUF")) fail("it is not a GGUF file");
  Reader reader(bytes.text().substr(4));
  if (const auto version = reader.number<std::uint32_t>(); version != 2 && version != 3) {
    if (version % (1 << 24) == 0 && version > 0) fail("it is for big-endian machines");
    fail("it has GGUF version {}, and Ferrule reads 2 and 3", version);
  }
  const auto tensors = reader.number<std::uint64_t>();
  File file;
  for (auto keys = reader.number<std::uint64_t>(); keys > 0; --keys) {
    const std::string key = reader.text();
    if (!file.metadata.emplace(key, reader.value(reader.number<std::uint32_t>())).second)
      fail("it has the key '{}' twice", key);
  }
  std::vector<Listed> list;
  while (list.size() < tensors) {
    Listed& listed = list.emplace_back(Listed{reader.text()});
    const auto axes = reader.number<std::uint32_t>();
    if (axes > max_axes) fail("the tensor '{}' has {} axes, and GGUF allows {}", listed.name, axes, max_axes);
    while (listed.shape.size() < axes) listed.shape.insert(listed.shape.begin(), reader.number<Int>());
    listed.type = reader.number<std::uint32_t>();
    listed.offset = reader.number<std::uint64_t>();
    if (!file.tensors.emplace(listed.name, Entry()).second) fail("it has the tensor '{}' twice", listed.name);
  }

  const auto alignment = static_cast<std::size_t>(count_in(file.metadata, "general.alignment", 32));
  if (!std::has_single_bit(alignment)) fail("its alignment, {}, is not a power of two", alignment);
  const std::size_t header = bytes.span.size() - reader.bytes_left();
  const Bytes data{bytes.span.subspan(std::min(header + (-header & (alignment - 1)), bytes.span.size())), bytes.owner};
  std::ranges::sort(list, {}, &Listed::offset);
  for (std::uint64_t end = 0; const Listed& listed : list) {
    const Entry& entry = file.tensors[listed.name] = entry_for(listed, data);
    if (listed.offset < end) fail("it is inconsistent: the tensor '{}' overlaps the one before it", listed.name);
    end = listed.offset + entry.data.bytes();
  }
  return file;
}

File read_part(const std::filesystem::path& path) {
  return prefixing_errors(path.string() + ": ", [bytes = map_file(path)] { return parse(bytes); });
}

}  // namespace

File read(const std::filesystem::path& path) {
  File given = read_part(path);
  const auto count = [&](const File& file, const char* key, Int otherwise) {
    return prefixing_errors(path.string() + ": ", [&] { return count_in(file.metadata, key, otherwise); });
  };
  const Int parts = count(given, "split.count", 1);
  if (parts <= 1) return given;

  const auto suffix = [&](Int part) { return fmt::format("-{:05}-of-{:05}.gguf", part + 1, parts); };
  std::string stem = path.string();
  const std::string own_suffix = suffix(count(given, "split.no", 0));
  if (!stem.ends_with(own_suffix))
    fail("{}: it is one of {} parts, and the others cannot be found unless its name ends in {}", stem, parts,
         own_suffix);
  stem.resize(stem.size() - own_suffix.size());
  File whole = read_part(stem + suffix(0));
  for (Int part = 1; part < parts; ++part) {
    File next = read_part(stem + suffix(part));
    whole.tensors.merge(next.tensors);
    if (!next.tensors.empty())
      fail("{}: the tensor '{}' is in an earlier part too", stem + suffix(part), next.tensors.begin()->first);
  }
  if (const Int expected = count(whole, "split.tensors.count", std::ssize(whole.tensors));
      expected != std::ssize(whole.tensors)) {
    fail("{}: its parts have {} tensors, and should have {}", path.string(), whole.tensors.size(), expected);
  }
  return whole;
}

}  // namespace ferrule::gguf
