#include "runtime/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstdio>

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

}  // namespace

int quota_cores(const std::string& membership, const std::string& mount) {
  char text[4096] = "";
  scan_file(membership, "%4095[^\a]", text);
  int cores = INT_MAX;
  // Each line is "number:controllers:path". A container may see its own group as the root, under any path.
  for (const auto& [mark, root] :
       {std::pair("::", mount), {":cpu:", mount + "/cpu"}, {":cpu,cpuacct:", mount + "/cpu"}}) {
    std::string group = text;
    const std::size_t start = group.find(mark);
    if (start == std::string::npos) continue;
    group.erase(0, start + std::string_view(mark).size());
    for (std::size_t end = group.find('\n'); end != std::string::npos; end = group.rfind('/'))
      cores = std::min(cores, quota_in(root + group.erase(end)));
  }
  return cores;
}

int allowed_threads() {
  cpu_set_t cores;
  const int affine = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
  return std::max(1, std::min(affine, quota_cores("/proc/self/cgroup", "/sys/fs/cgroup")));
}

}  // namespace ferrule::runtime
