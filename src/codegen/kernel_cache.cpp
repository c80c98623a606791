#include "codegen/kernel_cache.hpp"

#define XXH_INLINE_ALL
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <mutex>
#include <sstream>

#include "base/check.hpp"
#include "base/interrupt.hpp"
#include "base/memory.hpp"
#include "runtime/cores.hpp"

namespace ferrule::codegen {
namespace {

// A failed allocation leaves LLVM's locks held, and ends the process while a thread starts. So neither begins without
// room to spare. A thread also takes a stack, and addresses for a heap of its own.
constexpr std::size_t bytes_per_compile = std::size_t{64} << 20;
constexpr std::size_t bytes_per_thread = 4 * bytes_per_compile;

namespace fs = std::filesystem;

constexpr std::size_t hash_digits = 32;
// The number is the format's version. An entry is the hash of its binary, then the binary.
constexpr std::string_view extension = ".kernel1";
// The folders in which Python's Embedder and Reranker keep whole networks. Only `clear` removes them.
constexpr std::string_view network_extension = ".network1";

std::atomic<std::size_t> hits;
std::atomic<std::size_t> misses;

std::optional<std::string> read_intact(const fs::path& path) {
  std::ostringstream stream;
  stream << std::ifstream(path, std::ios::binary).rdbuf();
  std::string entry = std::move(stream).str();
  if (entry.size() < hash_digits || !entry.starts_with(content_hash(std::string_view(entry).substr(hash_digits))))
    return {};
  return entry.erase(0, hash_digits);
}

}  // namespace

std::string content_hash(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

KernelCache::KernelCache(const CompileOptions& options)
    : directory_(options.cache_dir()), max_bytes_(options.cache_max_bytes()) {}

fs::path KernelCache::path_of(const std::string& key) const {
  return directory_ / (content_hash(key) + std::string(extension));
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  if (directory_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return read_intact(path);
}

// Other processes may read at any moment, so an entry appears whole or not at all. A cache that cannot be written
// only costs time.
void KernelCache::keep(const std::string& key, const std::string& value) const {
  if (directory_.empty()) return;
  const fs::path path = path_of(key);
  std::error_code ignored;
  fs::create_directories(directory_, ignored);
  const fs::path draft = fmt::format("{}.{}", path.string(), gettid());
  std::ofstream file(draft, std::ios::binary);
  file << content_hash(value) << value;
  file.close();
  if (file) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

std::vector<std::string> KernelCache::compile_all(const std::vector<std::string>& sources, const std::string& recipe,
                                                  const std::function<std::string(const std::string&)>& compile) const {
  std::vector<std::string> binaries(sources.size());
  std::vector<std::size_t> missing;
  std::map<std::string_view, std::size_t> first_with;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (!first_with.emplace(sources[i], i).second) continue;
    if (auto found = find(recipe + sources[i])) {
      binaries[i] = std::move(*found);
    } else {
      missing.push_back(i);
    }
  }
  hits += first_with.size() - missing.size();
  misses += missing.size();

  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t job = next++; job < missing.size(); job = next++) {
      allow_interrupt();
      if (!has_room_for(bytes_per_compile))
        fail<DeviceError>("out of memory: compiling a kernel needs {} MB to spare", bytes_per_compile >> 20);
      const std::size_t i = missing[job];
      binaries[i] = compile(sources[i]);
      keep(recipe + sources[i], binaries[i]);
    }
  };
  std::vector<std::future<void>> helpers;
  std::size_t threads = std::min<std::size_t>(runtime::allowed_threads(), missing.size());
  while (threads > 1 && !has_room_for(threads * bytes_per_thread)) --threads;
  // Where no thread can be started, the others do its share.
  for (std::size_t i = 1; i < threads; ++i) helpers.push_back(std::async(work));
  try {
    work();
  } catch (...) {
    next = missing.size();
    throw;
  }
  for (auto& helper : helpers) helper.get();
  for (std::size_t i = 0; i < sources.size(); ++i) binaries[i] = binaries[first_with[sources[i]]];
  // Listing a large cache is slow, so it is done when a process first adds to it, and then after each sixteenth.
  static std::atomic<std::uintmax_t> added_bytes = UINTMAX_MAX / 2;
  for (const std::size_t i : missing) added_bytes += binaries[i].size();
  if (!missing.empty() && added_bytes > max_bytes_ / 16) {
    added_bytes = 0;
    trim();
  }
  return binaries;
}

std::vector<fs::directory_entry> KernelCache::entries() const {
  std::vector<fs::directory_entry> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(directory_, ignored)) {
    if (entry.path().extension() == extension) found.push_back(entry);
  }
  return found;
}

void KernelCache::trim() const {
  std::error_code error;
  std::vector<std::pair<fs::file_time_type, fs::directory_entry>> newest_first;
  for (const auto& entry : entries()) newest_first.emplace_back(entry.last_write_time(error), entry);
  std::ranges::sort(newest_first, std::greater{});
  std::uintmax_t total = 0;
  for (const auto& [time, entry] : newest_first) {
    if (const std::uintmax_t size = entry.file_size(error); !error) total += size;
    if (total > max_bytes_) fs::remove(entry, error);
  }
}

CacheStats KernelCache::stats() const { return {hits, misses, entries().size()}; }

void KernelCache::clear() const {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(directory_, ignored)) {
    if (entry.path().extension() != extension && entry.path().extension() != network_extension) continue;
    std::error_code error;
    fs::remove_all(entry, error);
    if (error) fail<OptionError>("cannot remove {}: {}", entry.path().string(), error.message());
  }
}

}  // namespace ferrule::codegen
