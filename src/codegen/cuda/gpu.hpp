// A GPU, and the things on it that must be given back.
#pragma once

#include <memory>
#include <span>

#include "base/memory.hpp"
#include "base/number.hpp"
#include "codegen/cuda/driver.hpp"

namespace ferrule::cuda {

/// Memory, a module, a stream or a graph. The last copy releases it.
using Resource = std::shared_ptr<void>;

class Gpu {
 public:
  /// Throws `DeviceError` if there is no such GPU. Each lives as long as the process.
  static const Gpu& at(int index);

  /// Makes the GPU's primary context, which PyTorch and others share, current for a while. All below needs that.
  class Use {
   public:
    explicit Use(const Gpu& gpu) { driver().push_context(gpu.context_); }
    ~Use() { driver().pop_context.unchecked(&ignored_); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    Handle ignored_ = nullptr;
  };

  Resource own(Handle handle, const Checked<Handle>& release) const;
  Resource allocate(std::size_t bytes) const;
  /// Host memory that kernels can write and the copy engines can read.
  Resource allocate_pinned(std::size_t bytes) const;
  /// See `runtime/guard_pages.hpp`.
  Bytes allocate_between_guards(std::size_t bytes) const;
  /// Allocated and freed in the order of `stream`, which must outlive it.
  Tensor tensor(DType dtype, const Ints& shape, Handle stream) const;
  /// A copy that has finished, unless the tensor is there already. It makes the context current itself.
  Tensor transfer(const Tensor& source, Device to, Handle stream) const;

  /// Replaces host tensors by copies in one block. Those that share memory still do. It makes the context current
  /// itself.
  void move_here(const std::vector<Tensor*>& tensors) const;
  /// Waits for all work on the GPU, and reports nothing. It makes the context current itself.
  void finish_all() const noexcept;
  /// The same, and then gives the memory of freed tensors back to the system.
  void release_spare_memory() const noexcept;

  int index = 0;
  std::string name;
  int capability = 0;
  int cores = 0;
  int shared_bytes = 0;  ///< The most that a block can have.

 private:
  explicit Gpu(int number);

  Handle context_ = nullptr;
  Handle pool_ = nullptr;
};

/// From a cubin or PTX. If the driver is too old for it, the error says what to install.
void load_module(Handle* module, const std::string& code);

/// One kernel launch. Its arguments are the words of the kernel's `Problem`.
struct Launch {
  Handle function = nullptr;
  LaunchShape shape;
  int cluster = 1;
  bool overlaps = false;  ///< Whether it may start before the launch before it has ended.
  Ints arguments;
};

void enqueue(const Launch& launch, Handle stream);

/// Launches that are replayed as one.
class LaunchGraph {
 public:
  LaunchGraph(const Gpu& gpu, std::span<const Launch> launches);
  /// For a launch whose arguments have changed.
  void update(std::size_t position, const Launch& launch) const;
  void replay(Handle stream) const { driver().launch_graph(instance_.get(), stream); }

 private:
  Resource graph_;
  Resource instance_;
  std::vector<Handle> nodes_;
};

/// The time of one launch among many like it, which leaves out the cost of starting.
double seconds_for(const Gpu& gpu, const Launch& launch, Handle stream);

}  // namespace ferrule::cuda
