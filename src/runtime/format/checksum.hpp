// Checksums, all of them XXH3 in 64 bits.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ferrule::runtime {

std::uint64_t hash_of(std::string_view bytes);

/// The hash of the hashes of each megabyte, which threads can work out side by side.
std::uint64_t checksum_of(std::string_view bytes, int threads);

/// The same, for bytes that come in pieces.
class RunningChecksum {
 public:
  void add(std::string_view bytes);
  std::uint64_t value() const;

 private:
  std::string hashes_;
  std::string partial_;  ///< The last megabyte, until it is full.
};

}  // namespace ferrule::runtime
