#include "runtime/format/files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/check.hpp"

namespace ferrule::runtime {
namespace {

struct DiskFile {
  std::string path;
  std::string draft;  ///< Where it is written, until it is committed.
  int descriptor = -1;
  void* mapping = nullptr;
  std::uint64_t mapped_bytes = 0;
  struct stat when_opened{};
};

DiskFile& disk_file(void* file) { return *static_cast<DiskFile*>(file); }

// `std::filesystem` would grow every NATIVE artifact.
int make_folders_for(const std::string& path) {
  for (std::size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    if (mkdir(path.substr(0, end).c_str(), 0777) != 0 && errno != EEXIST) return errno;
  }
  return 0;
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1) + '.'; }

/// Whoever writes a draft holds a lock on it, so one without a lock is that of a process that died.
void remove_dead_drafts(const std::string& path) {
  const std::string target = path.substr(path.rfind('/') + 1) + '.';
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(folder_of(path).c_str()), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    // The name of a constants file may change with its contents.
    const std::string_view name = entry->d_name;
    const bool is_ours = name.starts_with(target) || name.starts_with("constants");
    if (!is_ours || fnmatch("*.+([0-9])-+([0-9]).part", entry->d_name, FNM_EXTMATCH) != 0) continue;
    const int draft = openat(dirfd(folder.get()), entry->d_name, O_WRONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
    if (draft < 0) continue;
    if (flock(draft, LOCK_EX | LOCK_NB) == 0) unlinkat(dirfd(folder.get()), entry->d_name, 0);
    close(draft);
  }
}

int open_draft(DiskFile& file) {
  static std::atomic<int> drafts;
  if (const int status = make_folders_for(file.path); status != 0) return status;
  remove_dead_drafts(file.path);
  while (true) {
    file.draft = fmt::format("{}.{}-{}.part", file.path, getpid(), drafts++);
    file.descriptor = open(file.draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file.descriptor < 0 && errno == EEXIST) continue;
    if (file.descriptor < 0) return errno;
    flock(file.descriptor, LOCK_EX);
    // Before the lock was taken, another process may have taken the draft for dead.
    if (fstat(file.descriptor, &file.when_opened) != 0 || file.when_opened.st_nlink > 0) return 0;
    close(file.descriptor);
  }
}

int open_to_read(DiskFile& file) {
  file.descriptor = open(file.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file.descriptor < 0) return errno;
  fstat(file.descriptor, &file.when_opened);
  return 0;
}

int disk_open(void* folder, const char* name, int for_writing, void** file) {
  auto opened = std::make_unique<DiskFile>(DiskFile{*static_cast<const std::string*>(folder) + name});
  const int status = for_writing != 0 ? open_draft(*opened) : open_to_read(*opened);
  if (status == 0) *file = opened.release();
  return status;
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

// Renaming leaves the old file whole for any process that has it mapped. Syncing the folder keeps renames in order
// through a power cut.
int rename_durably(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return errno;
  if (const int folder = open(folder_of(to).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
  return 0;
}

int disk_commit(void*, void* file) {
  DiskFile& written = disk_file(file);
  const int status = fsync(written.descriptor) != 0 ? errno : rename_durably(written.draft, written.path);
  if (status == 0) written.draft.clear();
  return status;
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
          *prefix,
          true};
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

void File::check_unchanged() const {
  if (!is_on_disk_) return;
  const DiskFile& file = disk_file(handle_.get());
  const auto stamp = [](const struct stat& status) {
    return std::tuple(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  };
  struct stat now{};
  check(fstat(file.descriptor, &now) == 0 ? 0 : errno, "read");
  if (stamp(now) == stamp(file.when_opened)) return;
  fail<ArtifactError>(
      "{} was written to while a model used it. Load the model again, and replace such a file by "
      "renaming another over it",
      label);
}

void rename(const FileSystem& system, const std::string& from, const std::string& to) {
  if (system.is_folder) {
    const int status = rename_durably(system.prefix + from, system.prefix + to);
    if (status != 0) fail<ArtifactError>("cannot write {}{}: {}", system.prefix, to, std::strerror(status));
    return;
  }
  const File source = File::open(system, from).value();
  const File target = File::create(system, to);
  std::string piece(std::size_t{16} << 20, '\0');
  for (std::uint64_t done = 0, size = source.size(); done < size; done += piece.size()) {
    piece.resize(std::min<std::uint64_t>(piece.size(), size - done));
    source.read(done, piece.data(), piece.size());
    target.write(piece);
  }
  target.commit();
  File::create(system, from).commit();
}

std::shared_ptr<void> lock_folder(const std::string& path) {
  const std::string inside = path.empty() ? "." : path + "/.";
  make_folders_for(inside);
  // Whatever is wrong with the folder is reported when a file is made in it.
  DIR* const folder = opendir(inside.c_str());
  if (!folder) return nullptr;
  flock(dirfd(folder), LOCK_EX);
  return {folder, closedir};
}

}  // namespace ferrule::runtime
