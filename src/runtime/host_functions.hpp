// What a program may call between its kernels. New programs only read sizes and draw random numbers. The others serve
// artifacts of format version 1, and are the interpreter's reference for sorts and Fourier transforms.
#pragma once

#include <span>
#include <string>

#include "ferrule/tensor.hpp"

namespace ferrule::runtime {

/// Throws `ModelError` unless a function has this name and takes that many operands.
void check_host_function(const std::string& name, std::size_t operands);
/// The message of an `InputError` starts with `source`.
Tensor call_host_function(const std::string& name, std::span<const Tensor> operands, const std::string& source);

/// The intersection over union of two boxes, each given as two opposite corners.
float box_overlap(const float* a, const float* b);
/// `fourier` and `inverse_fourier`: O(n log n) for every length.
Tensor fourier_transform(const Tensor& signal, bool inverse);
/// `fourier_power`: `op::segment_power` of the transform.
Tensor fourier_power(const Tensor& segments);
/// `ort_uniform` and `ort_normal`: see `ops/random.hpp`.
Tensor ort_draws(std::span<const Tensor> operands, bool is_normal);

}  // namespace ferrule::runtime
