// How many cores the process may use, and how much memory.
#pragma once

#include <string>

namespace ferrule::runtime {

/// As affinity and the quota allow.
int allowed_threads();

/// The tightest CPU quota of a process's cgroup and those above it, in either version, rounded up. `membership` is a
/// file such as /proc/self/cgroup.
int quota_cores(const std::string& membership, const std::string& mount);

/// The bytes that this process could still fill, within the machine's memory and the limits that are set on it.
std::size_t available_memory();

}  // namespace ferrule::runtime
