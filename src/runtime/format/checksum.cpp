#include "runtime/format/checksum.hpp"

// Every start of an artifact reads all its weights through this, so it is not worth making small.
#define XXH_SIZE_OPT 0
#define XXH_NO_INLINE_HINTS 0
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/memory.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::runtime {
namespace {

constexpr std::size_t piece_bytes = 1 << 20;

std::string hash_bytes(std::string_view piece) {
  const std::uint64_t hash = hash_of(piece);
  return {reinterpret_cast<const char*>(&hash), sizeof hash};
}

/// A `KernelFunction`, whose arguments are the bytes, their count, and the place for the hashes.
void hash_pieces(const std::int64_t* arguments, std::int64_t begin, std::int64_t end, void*) {
  const std::string_view bytes(reinterpret_cast<const char*>(arguments[0]), arguments[1]);
  auto* const hashes = reinterpret_cast<std::uint64_t*>(arguments[2]);
  for (std::int64_t i = begin; i < end; ++i) hashes[i] = hash_of(bytes.substr(i * piece_bytes, piece_bytes));
}

}  // namespace

std::uint64_t hash_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::uint64_t checksum_of(std::string_view bytes, int threads) {
  std::vector<std::uint64_t> hashes((bytes.size() + piece_bytes - 1) / piece_bytes);
  const int ways = static_cast<int>(std::clamp<std::size_t>(hashes.size() / 2, 1, threads));
  const std::array<std::int64_t, 3> arguments{address_of(bytes.data()), std::ssize(bytes), address_of(hashes.data())};
  std::vector<Counter> counters(ways + 1);
  const Work work{hash_pieces, arguments.data(), std::ssize(hashes), 1, ways, counters.data()};
  run_steps({&work, 1}, ways, nullptr, 0);
  return hash_of({reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof hashes.front()});
}

void RunningChecksum::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, piece_bytes - partial_.size());
    bytes.remove_prefix(part.size());
    partial_ += part;
    if (partial_.size() < piece_bytes) continue;
    hashes_ += hash_bytes(partial_);
    partial_.clear();
  }
}

std::uint64_t RunningChecksum::value() const {
  return hash_of(partial_.empty() ? hashes_ : hashes_ + hash_bytes(partial_));
}

}  // namespace ferrule::runtime
