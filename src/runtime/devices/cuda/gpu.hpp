// An NVIDIA GPU as a device. It uses the primary context, which PyTorch and others share.
#pragma once

#include "runtime/device.hpp"
#include "runtime/devices/cuda/api.hpp"

namespace ferrule::cuda {

/// Memory, a module, an event or a graph. The last copy releases it.
using Resource = std::shared_ptr<void>;

class Gpu final : public runtime::Driver {
 public:
  /// Throws `DeviceError` if there is no such GPU. Each lives as long as the process.
  static const Gpu& at(int index);

  Resource allocate(std::size_t bytes) const override;
  Resource allocate_zeros(std::size_t bytes, Handle stream) const override;
  std::size_t free_bytes() const override;
  Resource allocate_on(Handle stream, std::size_t bytes) const override;
  Resource allocate_pinned(std::size_t bytes) const override;
  Bytes allocate_between_guards(std::size_t bytes) const override;
  void copy(void* to, const void* from, const runtime::Rows& rows, Handle stream) const override;
  std::string obstacle_to(const runtime::Target& target) const override;
  std::unique_ptr<runtime::Module> load(const runtime::Program& program,
                                        const runtime::ModuleSettings& settings) const override;
  void order(Handle producer, Handle consumer) const override;
  void wait(Handle stream) const override { api().synchronize(stream); }
  void wait_for_all() const noexcept override;
  void trim() const noexcept override;

  Resource own(Handle handle, const Checked<Handle>& release) const;
  Resource event(bool is_timed) const;
  /// From a cubin or PTX. If the driver is too old for it, the error says what to install.
  Resource load_module(const std::string& code) const;
  /// A cubin runs on later GPUs of its own generation, unless it has Hopper's instructions. Others need its PTX.
  bool runs_cubins_for(int compiled_for) const {
    return capability == compiled_for || (capability / 10 == compiled_for / 10 && compiled_for != 90);
  }

  std::string name;
  int capability = 0;  ///< 90 for sm_90.
  int sms = 0;
  int shared_bytes = 0;  ///< The most that a block can have.

 private:
  explicit Gpu(int index);
  void enter() const override { api().push_context(context_); }
  void leave() const noexcept override;

  Handle context_ = nullptr;
  Handle pool_ = nullptr;
};

}  // namespace ferrule::cuda
