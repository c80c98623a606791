// The few algorithms that are no composition of primitives. `ops/host.hpp` says what each one computes.
#pragma once

#include <span>
#include <string>

#include "ferrule/tensor.hpp"

namespace ferrule::runtime {

/// Throws `ModelError` unless a function has this name and takes that many operands.
void check_host_function(const std::string& name, std::size_t operands);
/// The message of an `InputError` starts with `source`.
Tensor call_host_function(const std::string& name, std::span<const Tensor> operands, const std::string& source);

/// `fourier` and `inverse_fourier`: O(n log n) for every length.
Tensor fourier_transform(const Tensor& signal, bool inverse);
/// `fourier_power`: `op::segment_power` of the transform.
Tensor fourier_power(const Tensor& segments);
/// `ort_uniform` and `ort_normal`: see `ops/random.hpp`.
Tensor ort_draws(std::span<const Tensor> operands, bool is_normal);

}  // namespace ferrule::runtime
