// All that the runtime asks of a device: allocate, copy, load code, launch, order and wait. Each folder in `devices`
// has one implementation.
#pragma once

#include "base/memory.hpp"
#include "runtime/processor.hpp"
#include "runtime/program.hpp"

namespace ferrule::runtime {

/// A device's queue of work. Null is its default one.
using Stream = void*;
/// The last copy frees it.
using Memory = std::shared_ptr<void>;

/// What code assumes of a machine.
struct Target {
  Device::Kind device = Device::Kind::cpu;
  std::string name;     ///< As the option `target` has it.
  Processor processor;  ///< For host code, which a plan for a GPU may have too.
  int generation = 0;   ///< Of a GPU. Later ones are higher.
  /// Whether GPU code also comes in a form that later generations compile for themselves, as in an artifact.
  bool is_portable = false;
};

/// In place of a site, in an `IndexError`: the driver did not run a kernel to its end.
constexpr Int loop_cut_short = INT32_MAX;

/// A launch whose sizes are known.
struct Dispatch {
  const Launch* launch;
  Ints addresses;
  Ints bytes;  ///< Of each buffer.
  Ints scalars;
  /// Whether running it again changes nothing.
  bool is_repeatable = true;
};

/// For a GPU kernel that counts in 32 bits: throws `InputError` if one of its axes is too long for that.
void check_narrow_extents(const Program& program, const Dispatch& dispatch);

/// Dispatches in the form that a device starts fastest, to be run many times. It refers to its module.
class CommandList {
 public:
  virtual ~CommandList() = default;

  /// Points a dispatch's `argument`th buffer elsewhere.
  virtual void set_address(std::size_t dispatch, std::size_t argument, Int address) = 0;
  /// Working memory that each launch below must be given.
  virtual Int scratch_bytes() const { return 0; }

  virtual void launch(Stream stream, std::byte* scratch) = 0;
  /// Launches all, and returns once the first `count` have ended. Gives false if it cannot wait for just those.
  virtual bool launch_and_wait_for(std::size_t /*count*/, Stream stream, std::byte* scratch) {
    launch(stream, scratch);
    return false;
  }
  virtual void launch_one(std::size_t dispatch, Stream stream, std::byte* scratch) = 0;
  /// Launches all, waits, and gives the seconds that each took.
  virtual std::vector<double> launch_timed(Stream stream, std::byte* scratch) = 0;

  /// Runs a dispatch to its end on other buffers, with `rehearsal_bytes` of scratch memory. See `guard_pages.hpp`.
  virtual void rehearse(std::size_t dispatch, std::span<const Int> addresses, Stream stream, std::byte* scratch) = 0;
  virtual Int rehearsal_bytes(std::size_t /*dispatch*/) const { return 0; }

  /// The ways that the device has to run a dispatch, if there are several. The most promising is first, and in use.
  virtual std::vector<std::string> choices(std::size_t /*dispatch*/) const { return {}; }
  /// Puts one in use.
  virtual void choose(std::size_t /*dispatch*/, std::size_t /*choice*/) {}
  /// The seconds that a repeatable dispatch takes, among many like it.
  virtual double measure(std::size_t /*dispatch*/, Stream) { return 0; }
  /// Dispatches with the same text are fastest with the same choice.
  virtual std::string fingerprint(std::size_t /*dispatch*/) const { return {}; }
};

/// A program's kernels, loaded. It refers to the program.
class Module {
 public:
  virtual ~Module() = default;
  /// Throws `InputError` for sizes past the device's limits.
  virtual std::unique_ptr<CommandList> record(std::span<const Dispatch> dispatches, IndexError* error) const = 0;
};

/// Gives what `compile` makes of each source, or made in an earlier process. `recipe` names all else that shapes that.
/// It may call `compile` from several threads.
using CachingCompiler =
    std::function<std::vector<std::string>(const std::vector<std::string>& sources, const std::string& recipe,
                                           const std::function<std::string(const std::string&)>& compile)>;

struct ModuleSettings {
  int threads = 1;
  bool uses_graphs = true;  ///< Whether a GPU may replay a command list as one.
  CachingCompiler cache;    ///< For a driver that compiles code as it loads it. May be empty.
};

/// `count` runs of bytes, which lie `stride` apart where they are read, and side by side where they are written.
struct Rows {
  std::size_t bytes;
  std::size_t count = 1;
  std::size_t stride = bytes;
};

class Driver {
 public:
  explicit Driver(Device which) : device(which) {}
  virtual ~Driver() = default;

  /// Makes the device this thread's current one for a while. All that follows needs that.
  class Use {
   public:
    explicit Use(const Driver& driver) : driver_(driver) { driver.enter(); }
    ~Use() { driver_.leave(); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    const Driver& driver_;
  };

  /// It serves every stream.
  virtual Memory allocate(std::size_t bytes) const = 0;
  /// The same, filled with zeros by way of `stream`.
  virtual Memory allocate_zeros(std::size_t bytes, Stream stream) const = 0;
  /// What could be allocated now.
  virtual std::size_t free_bytes() const = 0;
  /// Quicker, but allocated and freed in the order of `stream`, which must outlive it.
  virtual Memory allocate_on(Stream stream, std::size_t bytes) const = 0;
  /// The same, starting with the first bytes of `old`, which it replaces.
  virtual Memory reallocate(Stream stream, Memory old, std::size_t kept_bytes, std::size_t bytes) const;
  /// Host memory that kernels can write, and that copies reach at full speed.
  virtual Memory allocate_pinned(std::size_t bytes) const = 0;
  /// At least so many bytes, with unmapped pages on both sides.
  virtual Bytes allocate_between_guards(std::size_t bytes) const = 0;

  /// Either end may be on the host. If `from` is, and is not pinned, it may change as soon as this returns.
  virtual void copy(void* to, const void* from, const Rows& rows, Stream stream) const = 0;

  /// Why code for that target cannot run on this device. Empty if it can.
  virtual std::string obstacle_to(const Target& target) const = 0;
  /// The program's constants must be on the device.
  virtual std::unique_ptr<Module> load(const Program& program, const ModuleSettings& settings) const = 0;

  /// Later work on `consumer` waits for what is now queued on `producer`. The host does not wait.
  virtual void order(Stream producer, Stream consumer) const = 0;
  virtual void wait(Stream stream) const = 0;
  /// For every stream. It reports nothing, and needs no `Use`.
  virtual void wait_for_all() const noexcept = 0;
  /// The same, and then gives freed memory back to the system.
  virtual void trim() const noexcept = 0;

  /// On the host, work has ended when its call returns, and needs no transfers.
  bool is_host() const { return device == Device(); }
  Tensor tensor_on(Stream stream, DType dtype, const Ints& shape) const;

  const Device device;
  /// What kernels may assume of a buffer's address.
  std::size_t alignment = 1;
  /// How many sets of sizes a program keeps its command lists for.
  std::size_t kept_bindings = 1;
  std::size_t max_allocation_bytes = SIZE_MAX;

 private:
  virtual void enter() const {}
  virtual void leave() const noexcept {}
};

// `devices/devices.cpp` has the list behind these.

/// Throws `DeviceError` if there is no such device. Each lives as long as the process.
const Driver& driver_for(Device device);
/// For an archive to read into.
std::shared_ptr<Code> empty_code(Device::Kind kind);
/// For each `Device::Kind`.
std::vector<std::string> device_kind_names();
/// What the C interface means by memory on the GPU with this number.
Device gpu_numbered(int index);

std::string name_of(Device::Kind kind);
using ferrule::name_of;
/// Its kind, a colon and its index.
std::string numbered_name_of(Device device);

}  // namespace ferrule::runtime
