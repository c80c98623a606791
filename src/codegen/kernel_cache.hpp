// Compiled kernels on disk, found by a hash of their source and of everything else that shapes them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "ferrule/model.hpp"

namespace ferrule::codegen {

/// 32 hexadecimal digits.
std::string content_hash(std::string_view text);

class KernelCache {
 public:
  /// With an empty `cache_dir`, nothing is kept.
  explicit KernelCache(const CompileOptions& options);

  /// The binary for each source. Those not found are compiled in parallel. `recipe` names the compiler and its
  /// settings.
  std::vector<std::string> compile_all(const std::vector<std::string>& sources, const std::string& recipe,
                                       const std::function<std::string(const std::string&)>& compile) const;

  /// For anything else that is dear to find out, such as the results of tuning.
  std::optional<std::string> find(const std::string& key) const;
  void keep(const std::string& key, const std::string& value) const;

  CacheStats stats() const;
  void clear() const;

 private:
  std::vector<std::filesystem::directory_entry> entries() const;
  std::filesystem::path path_of(const std::string& key) const;
  void trim() const;

  std::filesystem::path directory_;
  std::uintmax_t max_bytes_;
};

}  // namespace ferrule::codegen
