// Moves tensors between the host and devices, outside runs. Each copy has finished when its function returns.
#pragma once

#include "runtime/device.hpp"

namespace ferrule::runtime {

/// The tensor itself, if it is there already.
Tensor transfer(const Tensor& tensor, Device to, Stream stream = nullptr);
inline Tensor on_host(const Tensor& tensor, Stream stream = nullptr) { return transfer(tensor, {}, stream); }

/// Between tensors of one size, wherever they are.
void copy_elements(const Tensor& from, const Tensor& to, Stream stream = nullptr);

/// Replaces host tensors by copies, in as few allocations as the device allows. Those that share memory still do.
void move_together(const std::vector<Tensor*>& tensors, Device to);

}  // namespace ferrule::runtime
