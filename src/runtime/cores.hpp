// How many cores the process may use.
#pragma once

#include <string>

namespace ferrule::runtime {

/// As affinity and the quota allow.
int allowed_threads();

/// The tightest CPU quota of a process's cgroup and those above it, in either version, rounded up. `membership` is a
/// file such as /proc/self/cgroup.
int quota_cores(const std::string& membership, const std::string& mount);

}  // namespace ferrule::runtime
