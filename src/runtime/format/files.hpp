// Files behind the callbacks of `FerruleFileSystem`, and those callbacks for a folder on disk.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ferrule/artifact.h"

namespace ferrule::runtime {

struct FileSystem {
  FerruleFileSystem callbacks;
  std::shared_ptr<const void> owner;
  std::string prefix;  ///< Goes before a file's name in errors.
  bool is_folder = false;

  static FileSystem folder(const std::string& path);
  /// Throws `OptionError` if the table lacks a callback that reading needs.
  static FileSystem of(const FerruleFileSystem& callbacks);
};

/// Each function throws `ArtifactError` with the file's name and the system's reason. The last copy closes it.
class File {
 public:
  /// Nothing if it does not exist.
  static std::optional<File> open(const FileSystem& system, const std::string& name);
  /// It replaces an older file only at `commit`. On disk, missing folders are made.
  static File create(const FileSystem& system, const std::string& name);

  std::uint64_t size() const;
  void read(std::uint64_t offset, void* to, std::size_t bytes) const;
  /// Null where the file system cannot map. It stays valid while a copy of this object lives.
  const void* map() const;
  void write(std::string_view bytes) const;
  void commit() const;
  /// For a file in a folder: throws if it has been written to since it was opened. Replacing its name is no change.
  void check_unchanged() const;

  std::string label;

 private:
  File(const FileSystem& system, const std::string& name)
      : label(system.prefix + name), table_(system.callbacks), is_on_disk_(system.is_folder) {}
  int open_as(const FileSystem& system, const std::string& name, bool for_writing);
  void check(int status, const char* action) const;

  FerruleFileSystem table_;
  bool is_on_disk_;
  std::shared_ptr<void> handle_;
};

/// Gives the file `from` the name `to`, in one step where it is in a folder. Callbacks can only copy it and empty it.
void rename(const FileSystem& system, const std::string& from, const std::string& to);

/// Until the result is destroyed, no other process or thread gets this lock. It makes the folder.
std::shared_ptr<void> lock_folder(const std::string& path);

}  // namespace ferrule::runtime
