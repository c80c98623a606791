#include "runtime/devices/cpu/driver.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/lists.hpp"
#include "runtime/cores.hpp"
#include "runtime/format/archive.hpp"

namespace ferrule::cpu {
namespace {

using runtime::Dispatch;
using runtime::evaluate_for;
using runtime::Memory;
using runtime::Stream;

constexpr Int cache_line = 64;
// A thread's share must be worth the cache misses of handing it over.
constexpr Int min_cycles_per_thread = 6000;
// Waking the pool for a whole list costs more still.
constexpr Int min_cycles_for_pool = 60'000;
// Tasks are claimed in about this many pieces for each thread, which leaves some to be taken over.
constexpr Int claims_per_thread = 16;
// Wide enough to catch an access that is off by a whole row or image. It takes only addresses.
constexpr std::size_t guard_bytes = std::size_t{64} << 20;
constexpr std::size_t min_remapped_bytes = 1 << 20;

struct Unmap {
  std::size_t bytes;
  void operator()(void* pages) const {
    if (bytes > 0) munmap(pages, bytes);
  }
};

class Commands final : public runtime::CommandList {
 public:
  Commands(const runtime::Program& program, std::span<const Dispatch> dispatches, runtime::IndexError* error,
           int threads) {
    double cycles = 0;
    for (const Dispatch& dispatch : dispatches) {
      const Ints scalars = joined(dispatch.scalars, {address_of(error), dispatch.launch->first_site, threads});
      starts_.push_back(arguments_.size());
      arguments_ = joined(std::move(arguments_), joined(dispatch.addresses, scalars));
      cycles += share_out(code_of(program.kernels[dispatch.launch->kernel]), scalars, threads);
    }
    starts_.push_back(arguments_.size());

    std::size_t counters = 0;
    for (runtime::Work& work : work_) {
      if (cycles < min_cycles_for_pool) work.ways = 1;
      threads_ = std::max(threads_, work.ways);
      counters += work.ways + 1;
    }
    counters_ = std::vector<runtime::Counter>(threads_ > 1 ? counters : 0);
    for (std::size_t i = 0, used = 0; runtime::Work & work : work_) {
      work.arguments = &arguments_[starts_[i++]];
      if (threads_ > 1) work.counters = &counters_[std::exchange(used, used + work.ways + 1)];
    }
  }

  void set_address(std::size_t dispatch, std::size_t argument, Int address) override {
    arguments_[starts_[dispatch] + argument] = address;
  }
  Int scratch_bytes() const override { return scratch_per_thread_ * threads_; }

  void launch(Stream, std::byte* scratch) override {
    runtime::run_steps(work_, threads_, scratch, scratch_per_thread_);
  }
  void launch_one(std::size_t dispatch, Stream, std::byte* scratch) override {
    runtime::run_steps({&work_[dispatch], 1}, threads_, scratch, scratch_per_thread_);
  }
  std::vector<double> launch_timed(Stream, std::byte* scratch) override {
    Ints nanoseconds(work_.size() + 1);
    runtime::run_steps(work_, threads_, scratch, scratch_per_thread_, nanoseconds.data());
    std::vector<double> seconds;
    for (std::size_t i = 0; i < work_.size(); ++i)
      seconds.push_back(1e-9 * static_cast<double>(nanoseconds[i + 1] - nanoseconds[i]));
    return seconds;
  }

  void rehearse(std::size_t dispatch, std::span<const Int> addresses, Stream, std::byte* scratch) override {
    const runtime::Work& work = work_[dispatch];
    Ints arguments(work.arguments, work.arguments + (starts_[dispatch + 1] - starts_[dispatch]));
    std::ranges::copy(addresses, arguments.begin());
    if (work.tasks > 0) work.function(arguments.data(), 0, work.tasks, scratch);
  }
  Int rehearsal_bytes(std::size_t dispatch) const override { return scratch_of_[dispatch]; }

 private:
  /// Adds a kernel's work, divided among as many threads as it is worth, and gives its cycles.
  double share_out(const KernelCode& code, const Ints& scalars, int threads) {
    const Int tasks = evaluate_for(code.tasks, scalars);
    const double cycles = static_cast<double>(tasks) * static_cast<double>(evaluate_for(code.cycles_per_task, scalars));
    const double worth =
        std::min({cycles / min_cycles_per_thread, static_cast<double>(tasks), static_cast<double>(threads)});
    const int ways = std::max(static_cast<int>(worth), 1);
    const Int shared = std::min(evaluate_for(code.tasks_that_share, scalars), (tasks + ways - 1) / ways);
    const Int grain = ways == 1 ? tasks : std::max(tasks / (ways * claims_per_thread), shared);
    work_.push_back({.function = code.function, .tasks = tasks, .grain = std::max<Int>(grain, 1), .ways = ways});
    scratch_of_.push_back(evaluate_for(code.scratch_bytes, scalars));
    scratch_per_thread_ = std::max(scratch_per_thread_, round_up(scratch_of_.back(), cache_line));
    return cycles;
  }

  Ints arguments_;
  std::vector<std::size_t> starts_;  ///< Of each dispatch's arguments, and last their end.
  std::vector<runtime::Work> work_;
  std::vector<runtime::Counter> counters_;
  Ints scratch_of_;
  Int scratch_per_thread_ = 0;
  int threads_ = 1;
};

class Functions final : public runtime::Module {
 public:
  Functions(const runtime::Program& program, int threads) : program_(program), threads_(threads) {}

  std::unique_ptr<runtime::CommandList> record(std::span<const Dispatch> dispatches,
                                               runtime::IndexError* error) const override {
    return std::make_unique<Commands>(program_, dispatches, error, threads_);
  }

 private:
  const runtime::Program& program_;
  const int threads_;
};

class Host final : public runtime::Driver {
 public:
  Host() : Driver({}) { kept_bindings = 8; }

  Memory allocate(std::size_t bytes) const override { return ferrule::allocate(bytes); }
  /// Large blocks take no memory until they are written, which most of a long cache never is.
  Memory allocate_zeros(std::size_t bytes, Stream) const override {
    if (bytes < min_remapped_bytes) {
      Memory memory = allocate(bytes);
      std::memset(memory.get(), 0, bytes);
      return memory;
    }
    void* const pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) fail<DeviceError>("out of memory: cannot allocate {} bytes", bytes);
    madvise(pages, bytes, MADV_HUGEPAGE);
    return {pages, Unmap{bytes}};
  }
  std::size_t free_bytes() const override { return runtime::available_memory(); }
  Memory allocate_on(Stream, std::size_t bytes) const override { return allocate(bytes); }
  /// Large blocks have their pages moved and not copied, so that no byte is ever resident twice.
  Memory reallocate(Stream stream, Memory old, std::size_t kept_bytes, std::size_t bytes) const override {
    if (bytes < min_remapped_bytes) return Driver::reallocate(stream, std::move(old), kept_bytes, bytes);
    Unmap* const mapping = std::get_deleter<Unmap>(old);
    void* const pages = mapping ? mremap(old.get(), mapping->bytes, bytes, MREMAP_MAYMOVE)
                                : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) fail<DeviceError>("out of memory: cannot allocate {} bytes", bytes);
    if (mapping) {
      mapping->bytes = 0;
    } else {
      copy(pages, old.get(), {kept_bytes}, stream);
    }
    return {pages, Unmap{bytes}};
  }
  Memory allocate_pinned(std::size_t bytes) const override { return allocate(bytes); }
  Bytes allocate_between_guards(std::size_t bytes) const override {
    const std::size_t page = getpagesize();
    const std::size_t usable = (bytes / page + 1) * page;
    const std::size_t total = usable + 2 * guard_bytes;
    void* const pages = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::byte* const start = static_cast<std::byte*>(pages) + guard_bytes;
    if (pages == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0)
      fail<DeviceError>("out of memory: cannot allocate {} bytes between guard pages", bytes);
    return {{start, usable}, {pages, Unmap{total}}};
  }

  void copy(void* to, const void* from, const runtime::Rows& rows, Stream) const override {
    for (std::size_t row = 0; row < rows.count && rows.bytes > 0; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * rows.bytes,
                  static_cast<const std::byte*>(from) + row * rows.stride, rows.bytes);
    }
  }

  std::string obstacle_to(const runtime::Target& target) const override {
    return runtime::obstacle_to(target.processor);
  }
  std::unique_ptr<runtime::Module> load(const runtime::Program& program,
                                        const runtime::ModuleSettings& settings) const override {
    return std::make_unique<Functions>(program, settings.threads);
  }

  void order(Stream, Stream) const override {}
  void wait(Stream) const override {}
  void wait_for_all() const noexcept override {}
  void trim() const noexcept override {}
};

}  // namespace

void KernelCode::fields(runtime::Archive& archive) {
  archive.fields(number, tasks, cycles_per_task, scratch_bytes, tasks_that_share);
}

void for_each_function(const runtime::Plan& plan, const std::function<void(KernelCode&)>& visit) {
  for_each_program(plan, [&](const runtime::Program& program) {
    for (const runtime::Kernel& kernel : program.kernels) {
      if (kernel.code->device() == Device::Kind::cpu) visit(code_of(kernel));
    }
  });
}

const runtime::Driver& driver() {
  // Never destroyed, since a model may outlive static objects.
  static const auto* const host = new Host;
  return *host;
}

}  // namespace ferrule::cpu
