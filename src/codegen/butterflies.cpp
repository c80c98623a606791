#include "codegen/butterflies.hpp"

#include <cmath>
#include <numbers>

namespace ferrule::codegen {
namespace {

using Kind = Butterfly::Step::Kind;
using Point = Butterfly::Point;
using Points = std::vector<Point>;

class ButterflyBuilder {
 public:
  explicit ButterflyBuilder(int radix) : inputs_(2 * radix) {}

  Butterfly build() {
    Points points;
    for (int part = 0; part < inputs_; part += 2) points.push_back({part, part + 1});
    const Points results = transform(points);
    return {steps_, results};
  }

 private:
  int emit(const Butterfly::Step& step) {
    steps_.push_back(step);
    return inputs_ + static_cast<int>(steps_.size()) - 1;
  }
  Point each(Kind kind, Point a, Point b, double factor = 0) {
    return {emit({kind, a.re, b.re, factor}), emit({kind, a.im, b.im, factor})};
  }
  Point minus_i_times(Point a, Point b) { return {emit({Kind::add, a.re, b.im}), emit({Kind::subtract, a.im, b.re})}; }
  Point plus_i_times(Point a, Point b) { return {emit({Kind::subtract, a.re, b.im}), emit({Kind::add, a.im, b.re})}; }

  static double angle_of(std::size_t turns, std::size_t period) {
    return 2 * std::numbers::pi * static_cast<double>(turns % period) / static_cast<double>(period);
  }
  Point rotated_back(Point x, double angle) {
    const Point scaled = each(Kind::scale, x, x, std::cos(angle));
    return {emit({Kind::add_scaled, x.im, scaled.re, std::sin(angle)}),
            emit({Kind::add_scaled, x.re, scaled.im, -std::sin(angle)})};
  }

  Points transform(const Points& x) { return x.size() % 2 == 0 ? by_halves(x) : by_symmetry(x); }

  /// Decimation in time.
  Points by_halves(const Points& x) {
    const std::size_t half = x.size() / 2;
    Points even;
    Points odd;
    for (std::size_t i = 0; i < x.size(); ++i) (i % 2 == 0 ? even : odd).push_back(x[i]);
    even = transform(even);
    odd = transform(odd);
    Points y(x.size());
    for (std::size_t k = 0; k < half; ++k) {
      if (2 * k == half) {
        y[k] = minus_i_times(even[k], odd[k]);
        y[k + half] = plus_i_times(even[k], odd[k]);
        continue;
      }
      const Point turned = k == 0 ? odd[k] : rotated_back(odd[k], angle_of(k, x.size()));
      y[k] = each(Kind::add, even[k], turned);
      y[k + half] = each(Kind::subtract, even[k], turned);
    }
    return y;
  }

  /// Points j and n - j share their cosines, and so do bins k and n - k.
  Points by_symmetry(const Points& x) {
    const std::size_t n = x.size();
    Points sums(n / 2 + 1);
    Points differences(n / 2 + 1);
    Points y(n, x.front());
    for (std::size_t j = 1; j <= n / 2; ++j) {
      sums[j] = each(Kind::add, x[j], x[n - j]);
      differences[j] = each(Kind::subtract, x[j], x[n - j]);
      y.front() = each(Kind::add, y.front(), sums[j]);
    }
    for (std::size_t k = 1; k <= n / 2; ++k) {
      Point cosines = x.front();
      Point sines = x.front();
      for (std::size_t j = 1; j <= n / 2; ++j) {
        cosines = each(Kind::add_scaled, sums[j], cosines, std::cos(angle_of(j * k, n)));
        sines = each(j == 1 ? Kind::scale : Kind::add_scaled, differences[j], sines, std::sin(angle_of(j * k, n)));
      }
      y[k] = minus_i_times(cosines, sines);
      y[n - k] = plus_i_times(cosines, sines);
    }
    return y;
  }

  const int inputs_;
  std::vector<Butterfly::Step> steps_;
};

}  // namespace

Butterfly butterfly_of(Int radix) { return ButterflyBuilder(static_cast<int>(radix)).build(); }

}  // namespace ferrule::codegen
