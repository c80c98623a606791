// Each thread starts on its own range of a step's tasks, so it finds last run's data in its cache, and then takes from
// the others. A step is over when its tasks are, not when every thread has arrived, so a late worker delays nobody.
#include "runtime/thread_pool.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>
#include <new>

namespace ferrule::runtime {
namespace {

// Long enough to bridge the gap between runs in a loop, short enough not to be noticed by other programs.
constexpr std::int64_t spin_nanoseconds = 200'000;
// A wait this long means that the thread waited for has lost its core.
constexpr int spins_before_yield = 1 << 12;

struct Job {
  std::span<const Work> steps;
  int threads;
  std::byte* scratch;
  std::size_t scratch_bytes;
};

struct Pool {
  std::atomic<bool> is_busy{false};
  int workers = 0;
  alignas(64) std::atomic<std::uint32_t> epoch{0};
  std::atomic<const Job*> job{nullptr};
  std::atomic<int> job_threads{0};
  alignas(64) std::atomic<int> visitors{0};
  alignas(64) std::atomic<int> sleepers{0};
};

Pool pool;

void relax() {
#if defined(__aarch64__)
  asm volatile("yield");
#else
  __builtin_ia32_pause();
#endif
}

std::int64_t now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

template <class Condition>
void spin_until(Condition holds) {
  for (int spins = 0; !holds(); ++spins) {
    if (spins < spins_before_yield) {
      relax();
    } else {
      sched_yield();
    }
  }
}

void share(const Work& work, int thread, void* scratch) {
  std::int64_t finished = 0;
  for (int i = 0; i < work.ways; ++i) {
    const int way = (thread + i) % work.ways;
    const std::int64_t end = work.tasks * (way + 1) / work.ways;
    std::atomic<std::int64_t>& next = work.counters[way].value;
    while (next.load(std::memory_order_relaxed) < end) {
      const std::int64_t first = next.fetch_add(work.grain, std::memory_order_relaxed);
      if (first >= end) break;
      const std::int64_t last = std::min(first + work.grain, end);
      work.function(work.arguments, first, last, scratch);
      finished += last - first;
    }
  }
  if (finished > 0) work.counters[work.ways].value.fetch_add(finished, std::memory_order_release);
}

void walk(const Job& job, int thread, std::int64_t* clock = nullptr) {
  for (const Work& work : job.steps) {
    if (thread < work.ways) share(work, thread, job.scratch + thread * job.scratch_bytes);
    spin_until([&] { return work.counters[work.ways].value.load(std::memory_order_acquire) == work.tasks; });
    if (clock) *clock++ = now();
  }
}

void* worker(void* number) {
  const auto thread = static_cast<int>(reinterpret_cast<std::intptr_t>(number));
  std::int64_t idle_since = now();
  for (std::uint32_t seen = pool.epoch - 1;;) {
    while (pool.epoch == seen) {
      relax();
      if (now() - idle_since < spin_nanoseconds) continue;
      ++pool.sleepers;
      syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_PRIVATE, seen, nullptr);
      --pool.sleepers;
    }
    seen = pool.epoch;
    if (thread >= pool.job_threads) continue;
    ++pool.visitors;
    if (const Job* job = pool.job; job && thread < job->threads) walk(*job, thread);
    --pool.visitors;
    idle_since = now();
  }
}

void start_workers(int workers) {
  // A forked child has none of the threads, and starts its own.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });
  // The caller takes over the ranges of any worker that could not be started.
  for (pthread_t handle{}; pool.workers < workers; ++pool.workers) {
    if (pthread_create(&handle, nullptr, worker, reinterpret_cast<void*>(std::intptr_t{pool.workers + 1})) != 0) return;
    pthread_detach(handle);
  }
}

}  // namespace

void run_steps(std::span<const Work> steps, int threads, std::byte* scratch, std::size_t scratch_bytes,
               std::int64_t* clock) {
  if (clock) *clock++ = now();
  if (threads <= 1 || pool.is_busy.exchange(true, std::memory_order_acquire)) {
    for (const Work& work : steps) {
      if (work.tasks > 0) work.function(work.arguments, 0, work.tasks, scratch);
      if (clock) *clock++ = now();
    }
    return;
  }
  start_workers(threads - 1);
  for (const Work& work : steps) {
    for (int way = 0; way < work.ways; ++way)
      work.counters[way].value.store(work.tasks * way / work.ways, std::memory_order_relaxed);
    work.counters[work.ways].value.store(0, std::memory_order_relaxed);
  }
  const Job job{steps, threads, scratch, scratch_bytes};
  pool.job_threads = threads;
  pool.job = &job;
  ++pool.epoch;
  if (pool.sleepers > 0) syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, INT_MAX);
  walk(job, 0, clock);
  pool.job = nullptr;
  spin_until([] { return pool.visitors == 0; });
  pool.is_busy.store(false, std::memory_order_release);
}

}  // namespace ferrule::runtime
