#include "runtime/cores.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <vector>

namespace ferrule::runtime {
namespace {

// Streams would add 300 kB to every NATIVE artifact.
template <class... Fields>
bool scan_file(const std::string& path, const char* format, Fields*... fields) {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (!file) return false;
  const bool is_whole = std::fscanf(file, format, fields...) == sizeof...(fields);
  std::fclose(file);
  return is_whole;
}

int quota_in(const std::string& folder) {
  long quota = 0;
  long period = 0;
  const bool is_read = scan_file(folder + "/cpu.max", "%ld %ld", &quota, &period) ||
                       (scan_file(folder + "/cpu.cfs_quota_us", "%ld", &quota) &&
                        scan_file(folder + "/cpu.cfs_period_us", "%ld", &period));
  return is_read && quota > 0 && period > 0 ? static_cast<int>((quota + period - 1) / period) : INT_MAX;
}

/// Nothing limits the pages of files, which the kernel drops when it must.
long room_in(const std::string& folder) {
  long limit = 0;
  long used = 0;
  if (scan_file(folder + "/memory.max", "%ld", &limit)) {
    scan_file(folder + "/memory.stat", "anon %ld", &used);
  } else if (scan_file(folder + "/memory.limit_in_bytes", "%ld", &limit)) {
    scan_file(folder + "/memory.stat", "cache %*d rss %ld", &used);
  } else {
    return LONG_MAX;
  }
  return std::max(limit - used, 0L);
}

/// The folders of a process's control groups, and of those above them. `old_lists` are the lists of controllers that
/// version 1 may have `controller` in.
std::vector<std::string> groups_of(const std::string& membership, const std::string& mount, const char* controller,
                                   std::vector<std::string> old_lists) {
  char text[4096] = "";
  scan_file(membership, "%4095[^\a]", text);
  std::vector<std::string> folders;
  old_lists.emplace_back();
  // Each line is "number:controllers:path". A container may see its own group as the root, under any path.
  for (const std::string& list : old_lists) {
    std::string group = text;
    const std::size_t start = group.find(":" + list + ":");
    if (start == std::string::npos) continue;
    group.erase(0, start + list.size() + 2);
    for (std::size_t end = group.find('\n'); end != std::string::npos; end = group.rfind('/'))
      folders.push_back((list.empty() ? mount : mount + "/" + controller) + group.erase(end));
  }
  return folders;
}

}  // namespace

int quota_cores(const std::string& membership, const std::string& mount) {
  int cores = INT_MAX;
  for (const std::string& folder : groups_of(membership, mount, "cpu", {"cpu", "cpu,cpuacct"}))
    cores = std::min(cores, quota_in(folder));
  return cores;
}

std::size_t available_memory() {
  constexpr long kilobyte = 1024;
  long available = LONG_MAX / kilobyte;
  scan_file("/proc/meminfo", "MemTotal: %*d kB MemFree: %*d kB MemAvailable: %ld", &available);
  available *= kilobyte;
  for (const std::string& folder : groups_of("/proc/self/cgroup", "/sys/fs/cgroup", "memory", {"memory"}))
    available = std::min(available, room_in(folder));
  long mapped_pages = 0;
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < LONG_MAX &&
                      scan_file("/proc/self/statm", "%ld", &mapped_pages))
    available = std::min(available, static_cast<long>(limit.rlim_cur) - mapped_pages * getpagesize());
  return std::max(available, 0L);
}

int allowed_threads() {
  cpu_set_t cores;
  const int affine = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
  return std::max(1, std::min(affine, quota_cores("/proc/self/cgroup", "/sys/fs/cgroup")));
}

}  // namespace ferrule::runtime
