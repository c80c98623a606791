// Carries a run's inputs to a device that is not the host, and its outputs back.
//
// Small inputs go in one copy, and kernels write small outputs straight to the host. Each has a fixed place in a
// bounce buffer, so that a command list's addresses stay as they are. Larger tensors pass through pinned memory.
#pragma once

#include "runtime/device.hpp"

namespace ferrule::runtime {

class Transfers {
 public:
  /// So many threads share the copying of a large tensor on the host.
  void start_run(const Driver& driver, int threads);

  /// A place on the host for kernels to write, if the output is small enough. `to_host` copies it from there.
  std::optional<Tensor> zero_copy_output(DType dtype, const Ints& shape);
  /// Whether kernels can read an input where it is.
  bool is_in_place(const Tensor& input) const;
  /// Leaves as they are those inputs that the device does not read. It uses the bounce buffer only if the run will
  /// wait, since an output that stays on the device may be a donated input.
  std::vector<Tensor> to_device(std::span<const Tensor> inputs, const std::vector<bool>& is_read, bool will_wait,
                                Stream stream);
  /// Whether the device may still be reading host memory.
  bool has_lent_memory() const { return has_lent_memory_; }
  /// Waits for the stream. `copies` are on the host.
  void to_host(std::span<const Tensor> outputs, std::span<const Tensor> copies, Stream stream);

 private:
  struct Staging {
    Memory memory;
    std::size_t bytes = 0;
  };
  std::byte* reserve(Staging& staging, std::size_t bytes) const;
  void gather_small_inputs(std::vector<Tensor>& inputs, const std::vector<bool>& is_read, Stream stream) const;

  const Driver* driver_ = nullptr;
  int threads_ = 1;
  Memory host_bounce_;  ///< Inputs, then outputs.
  Memory device_bounce_;
  std::size_t zero_copy_bytes_ = 0;
  Staging inbound_;
  Staging outbound_;
  bool has_lent_memory_ = false;
};

}  // namespace ferrule::runtime
