// Radix 2 for powers of two. Any other length becomes a convolution of such a length (Bluestein's algorithm).
#include <algorithm>
#include <bit>
#include <complex>
#include <numbers>

#include "base/check.hpp"
#include "base/number.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::runtime {
namespace {

using Complex = std::complex<double>;
using Signal = std::vector<Complex>;

Complex half_turns(Int numerator, Int denominator) {
  return std::polar(1.0, -std::numbers::pi * static_cast<double>(numerator) / static_cast<double>(denominator));
}

/// `roots` are the first half of the roots of unity.
void transform_power_of_two(Signal& x, const Signal& roots) {
  const std::size_t n = x.size();
  for (std::size_t i = 1, reversed = 0; i < n; ++i) {
    std::size_t bit = n / 2;
    for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
    reversed ^= bit;
    if (i < reversed) std::swap(x[i], x[reversed]);
  }
  for (std::size_t half = 1; half < n; half *= 2) {
    for (std::size_t start = 0; start < n; start += 2 * half) {
      for (std::size_t k = 0; k < half; ++k) {
        const Complex odd = x[start + half + k] * roots[k * (n / 2 / half)];
        x[start + half + k] = x[start + k] - odd;
        x[start + k] += odd;
      }
    }
  }
}

class Transform {
 public:
  explicit Transform(Int n) {
    const auto length = static_cast<std::uint64_t>(n);
    const auto padded = static_cast<Int>(std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1));
    for (Int k = 0; k < padded / 2; ++k) roots_.push_back(half_turns(2 * k, padded));
    if (padded == n) return;
    filter_.resize(padded);
    for (Int k = 0; k < n; ++k) {
      chirp_.push_back(half_turns(k * k % (2 * n), n));
      filter_[k] = filter_[(padded - k) % padded] = std::conj(chirp_[k]) / static_cast<double>(padded);
    }
    transform_power_of_two(filter_, roots_);
  }

  void apply(Signal& x) const {
    if (chirp_.empty()) return transform_power_of_two(x, roots_);
    std::ranges::transform(x, chirp_, x.begin(), std::multiplies{});
    x.resize(filter_.size());
    transform_power_of_two(x, roots_);
    // The inverse transform is the conjugate of the transform of the conjugate.
    std::ranges::transform(x, filter_, x.begin(), [](Complex a, Complex b) { return std::conj(a * b); });
    transform_power_of_two(x, roots_);
    x.resize(chirp_.size());
    std::ranges::transform(x, chirp_, x.begin(), [](Complex a, Complex b) { return std::conj(a) * b; });
  }

 private:
  Signal roots_;
  Signal chirp_;
  Signal filter_;
};

}  // namespace

Tensor fourier_transform(const Tensor& signal, bool inverse) {
  Tensor spectrum(signal.dtype(), signal.shape());
  if (signal.size() == 0) return spectrum;
  const Int n = signal.shape().end()[-2];
  const double sign = inverse ? -1 : 1;
  const Transform transform(n);
  Signal row(n);
  for (Int start = 0, size = signal.size(); start < size; start += 2 * n) {
    for (Int k = 0; k < n; ++k)
      row[k] = {element(signal, start + 2 * k).real, sign * element(signal, start + 2 * k + 1).real};
    transform.apply(row);
    for (Int k = 0; k < n; ++k) {
      store_element(signal.dtype(), spectrum.data(), start + 2 * k, {.real = row[k].real()});
      store_element(signal.dtype(), spectrum.data(), start + 2 * k + 1, {.real = sign * row[k].imag()});
    }
  }
  return spectrum;
}

Tensor fourier_power(const Tensor& segments) {
  if (segments.shape().size() < 3 || segments.shape().back() != 2 || segments.shape().end()[-2] == 0) {
    fail<InputError>("a tensor of shape {} holds no segments", segments.shape());
  }
  const Int n = segments.shape().end()[-2];
  const Int count = segments.shape().end()[-3];
  const Int bins = n / 2 + 1;
  Ints shape(segments.shape().begin(), segments.shape().end() - 2);
  shape.back() = bins;
  Tensor powers(segments.dtype(), shape);
  const Transform transform(n);
  Signal row(n);
  for (Int signal = 0; signal < powers.size() / bins; ++signal) {
    std::vector<double> sums(bins);
    for (Int start = signal * count * n; start < (signal + 1) * count * n; start += n) {
      for (Int k = 0; k < n; ++k)
        row[k] = {element(segments, 2 * (start + k)).real, element(segments, 2 * (start + k) + 1).real};
      transform.apply(row);
      for (Int k = 0; k < bins; ++k) sums[k] += std::norm(row[k]);
    }
    for (Int k = 0; k < bins; ++k) store_element(powers.dtype(), powers.data(), signal * bins + k, {.real = sums[k]});
  }
  return powers;
}

}  // namespace ferrule::runtime
