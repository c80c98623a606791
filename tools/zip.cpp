// The offsets are those of PKWARE's APPNOTE. Sizes past 4 GB are in its ZIP64 records.
#include "zip.hpp"

#define ZLIB_CONST
#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <climits>
#include <cstdint>

#include "ferrule/error.hpp"

namespace ferrule::cli {
namespace {

using std::uint64_t;

constexpr uint64_t in_zip64_record = UINT32_MAX;

[[noreturn]] void fail_damaged() { throw InputError("it is truncated or damaged"); }

std::string_view bytes_at(std::string_view bytes, uint64_t offset, uint64_t count) {
  if (offset > bytes.size() || count > bytes.size() - offset) fail_damaged();
  return bytes.substr(offset, count);
}

uint64_t number_at(std::string_view bytes, uint64_t offset, uint64_t width) {
  uint64_t number = 0;
  bytes_at(bytes, offset, width).copy(reinterpret_cast<char*>(&number), width);
  return number;
}

/// The bytes from the central directory on.
std::string_view directory_of(std::string_view archive) {
  constexpr uint64_t locator_bytes = 20;
  const std::size_t end = archive.rfind("PK\5\6");
  if (end == std::string_view::npos) fail_damaged();
  uint64_t start = number_at(archive, end + 16, 4);
  if (start == in_zip64_record) start = number_at(archive, number_at(archive, end - locator_bytes + 8, 8) + 48, 8);
  return bytes_at(archive, start, archive.size() - start);
}

struct Entry {
  uint64_t size;
  uint64_t stored_size;
  uint64_t header;
};

/// Replaces each number that did not fit its own field.
void read_zip64(Entry& entry, std::string_view extras) {
  constexpr uint64_t zip64_tag = 1;
  while (!extras.empty()) {
    const std::string_view data = bytes_at(extras, 4, number_at(extras, 2, 2));
    for (uint64_t at = 0; uint64_t* number : {&entry.size, &entry.stored_size, &entry.header}) {
      if (number_at(extras, 0, 2) != zip64_tag || *number != in_zip64_record) continue;
      *number = number_at(data, at, 8);
      at += 8;
    }
    extras.remove_prefix(4 + data.size());
  }
}

std::string inflated(std::string_view stored, uint64_t size) {
  // Deflate cannot shrink anything further, so a larger size is damage and not a reason to allocate.
  constexpr uint64_t best_ratio = 1032;
  if (size / best_ratio > stored.size()) fail_damaged();
  std::string content(size, '\0');
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(stored.data()),
                  .next_out = reinterpret_cast<Bytef*>(content.data())};
  int status = inflateInit2(&stream, -MAX_WBITS);
  // zlib takes up to 4 GB at a time.
  while (status == Z_OK) {
    stream.avail_in = std::min<uint64_t>(stored.size() - stream.total_in, UINT_MAX);
    stream.avail_out = std::min<uint64_t>(size - stream.total_out, UINT_MAX);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  if (status != Z_STREAM_END || stream.total_out != size) fail_damaged();
  return content;
}

}  // namespace

std::map<std::string, std::string> unzip(std::string_view archive) {
  constexpr uint64_t record_bytes = 46;
  constexpr uint64_t header_bytes = 30;
  if (!archive.starts_with("PK")) throw InputError("it is not a .npz file");
  std::map<std::string, std::string> files;
  for (std::string_view record = directory_of(archive); record.starts_with("PK\1\2");) {
    const std::string name(bytes_at(record, record_bytes, number_at(record, 28, 2)));
    const std::string_view extras = bytes_at(record, record_bytes + name.size(), number_at(record, 30, 2));
    Entry entry{number_at(record, 24, 4), number_at(record, 20, 4), number_at(record, 42, 4)};
    read_zip64(entry, extras);
    const std::string_view header = bytes_at(archive, entry.header, header_bytes);
    const uint64_t start = entry.header + header_bytes + number_at(header, 26, 2) + number_at(header, 28, 2);
    const std::string_view stored = bytes_at(archive, start, entry.stored_size);

    const uint64_t method = number_at(record, 10, 2);
    if (method != 0 && method != Z_DEFLATED)
      throw InputError(fmt::format("'{}' is compressed in a way that NumPy does not write", name));
    const std::string& content = files[name] = method == 0 ? std::string(stored) : inflated(stored, entry.size);
    if (crc32_z(0, reinterpret_cast<const Bytef*>(content.data()), content.size()) != number_at(record, 16, 4))
      throw InputError(fmt::format("it is damaged: '{}' does not match its checksum", name));
    const uint64_t length = record_bytes + name.size() + extras.size() + number_at(record, 32, 2);
    record.remove_prefix(bytes_at(record, 0, length).size());
  }
  return files;
}

}  // namespace ferrule::cli
