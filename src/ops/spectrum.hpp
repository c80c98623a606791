// Fourier transforms, and Welch's estimate of a power spectrum.
#pragma once

#include "graph/builder.hpp"

namespace ferrule::ir {

namespace op {
/// {inner_axes, inverse, bins}: see `fourier`. That many axes lie between the transformed one and the last.
/// `lower_fourier` turns it into kernels.
extern const Op fourier;
}  // namespace op

/// The discrete Fourier transform along `axis`, unscaled in both directions, or its first `bins`. The last axis holds
/// the real and imaginary parts. That of a real signal has one element.
Value fourier(Builder& b, Value x, Int axis, bool inverse, std::optional<Expr> bins = std::nullopt);
/// The axis that an `op::fourier` transforms.
int transformed_axis(const Node& fourier);

/// The bins and the powers that `ferrule::welch_peaks` describes.
std::pair<Value, Value> welch_peaks(Builder& b, Value spectrum, Int count);

}  // namespace ferrule::ir
