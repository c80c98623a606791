#include "artifact/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/check.hpp"

namespace ferrule::artifact {
namespace {

struct DiskFile {
  std::string path;
  std::string draft;  ///< Where it is written, until it is committed.
  int descriptor = -1;
  void* mapping = nullptr;
  std::uint64_t mapped_bytes = 0;
};

DiskFile& disk_file(void* file) { return *static_cast<DiskFile*>(file); }

// `std::filesystem` would grow every NATIVE artifact.
int make_folders_for(const std::string& path) {
  for (std::size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    if (mkdir(path.substr(0, end).c_str(), 0777) != 0 && errno != EEXIST) return errno;
  }
  return 0;
}

int disk_open(void* folder, const char* name, int for_writing, void** file) {
  static std::atomic<int> drafts;
  auto opened = std::make_unique<DiskFile>(DiskFile{*static_cast<const std::string*>(folder) + name});
  if (for_writing != 0) {
    if (const int status = make_folders_for(opened->path); status != 0) return status;
    opened->draft = fmt::format("{}.{}-{}.part", opened->path, getpid(), drafts++);
  }
  opened->descriptor = for_writing != 0 ? open(opened->draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)
                                        : open(opened->path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (opened->descriptor < 0) return errno;
  *file = opened.release();
  return 0;
}

int disk_size(void*, void* file, std::uint64_t* bytes) {
  struct stat status{};
  if (fstat(disk_file(file).descriptor, &status) != 0) return errno;
  *bytes = status.st_size;
  return S_ISDIR(status.st_mode) ? EISDIR : 0;
}

int disk_read(void*, void* file, std::uint64_t offset, void* to, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = pread(disk_file(file).descriptor, static_cast<char*>(to) + done, bytes - done,
                                static_cast<off_t>(offset + done));
    if (count <= 0) return count < 0 ? errno : EIO;
    done += count;
  }
  return 0;
}

int disk_map(void*, void* file, const void** data) {
  DiskFile& opened = disk_file(file);
  if (const int status = disk_size(nullptr, file, &opened.mapped_bytes); status != 0) return status;
  void* mapping = mmap(nullptr, opened.mapped_bytes, PROT_READ, MAP_SHARED, opened.descriptor, 0);
  if (mapping == MAP_FAILED) return errno;
  *data = opened.mapping = mapping;
  return 0;
}

int disk_write(void*, void* file, const void* from, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = write(disk_file(file).descriptor, static_cast<const char*>(from) + done, bytes - done);
    if (count < 0) return errno;
    done += count;
  }
  return 0;
}

// Renaming leaves the old file whole for any process that has it mapped.
int disk_commit(void*, void* file) {
  DiskFile& written = disk_file(file);
  if (fsync(written.descriptor) != 0 || std::rename(written.draft.c_str(), written.path.c_str()) != 0) return errno;
  written.draft.clear();
  return 0;
}

void disk_close(void*, void* file) {
  const std::unique_ptr<DiskFile> closed(&disk_file(file));
  if (closed->mapping) munmap(closed->mapping, closed->mapped_bytes);
  if (!closed->draft.empty()) unlink(closed->draft.c_str());
  close(closed->descriptor);
}

}  // namespace

FileSystem FileSystem::folder(const std::string& path) {
  const auto prefix = std::make_shared<std::string>(path.empty() || path.ends_with('/') ? path : path + '/');
  return {{sizeof(FerruleFileSystem), prefix.get(), disk_open, disk_size, disk_read, disk_map, disk_write, disk_commit,
           disk_close},
          prefix,
          *prefix};
}

FileSystem FileSystem::of(const FerruleFileSystem& callbacks) {
  if (callbacks.struct_size < sizeof callbacks || !callbacks.open || !callbacks.size || !callbacks.read ||
      !callbacks.close) {
    fail<OptionError>("a file system needs its struct_size, and the callbacks open, size, read and close");
  }
  return {callbacks};
}

void File::check(int status, const char* action) const {
  if (status != 0) fail<ArtifactError>("cannot {} {}: {}", action, label, std::strerror(status));
}

int File::open_as(const FileSystem& system, const std::string& name, bool for_writing) {
  void* file = nullptr;
  const int status = table_.open(table_.user_data, name.c_str(), for_writing ? 1 : 0, &file);
  if (status == 0)
    handle_ = {file, [system](void* opened) { system.callbacks.close(system.callbacks.user_data, opened); }};
  return status;
}

std::optional<File> File::open(const FileSystem& system, const std::string& name) {
  File file(system, name);
  const int status = file.open_as(system, name, false);
  if (status == ENOENT) return std::nullopt;
  file.check(status, "open");
  return file;
}

File File::create(const FileSystem& system, const std::string& name) {
  File file(system, name);
  file.check(file.table_.write && file.table_.commit ? file.open_as(system, name, true) : EROFS, "write");
  return file;
}

std::uint64_t File::size() const {
  std::uint64_t bytes = 0;
  check(table_.size(table_.user_data, handle_.get(), &bytes), "read");
  return bytes;
}

void File::read(std::uint64_t offset, void* to, std::size_t bytes) const {
  check(table_.read(table_.user_data, handle_.get(), offset, to, bytes), "read");
}

const void* File::map() const {
  const void* data = nullptr;
  if (table_.map) check(table_.map(table_.user_data, handle_.get(), &data), "map");
  return data;
}

void File::write(std::string_view bytes) const {
  if (!bytes.empty()) check(table_.write(table_.user_data, handle_.get(), bytes.data(), bytes.size()), "write");
}

void File::commit() const { check(table_.commit(table_.user_data, handle_.get()), "write"); }

}  // namespace ferrule::artifact
