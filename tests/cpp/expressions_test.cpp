// Random expressions are built twice: through the simplifier, and as plain arithmetic on sample points.
#include <gtest/gtest.h>

#include <algorithm>

#include "dice.hpp"
#include "sym/expr.hpp"

namespace ferrule {
namespace {

constexpr int points = 24;

/// An expression, with the value that it must have at each point.
struct Sample {
  Expr e;
  Ints values;
};

Int floored(Int a, Int divisor) { return a / divisor - (a % divisor < 0 ? 1 : 0); }

class Sampler {
 public:
  explicit Sampler(unsigned seed) : dice_(seed) {
    const Sample n = leaf(sym::symbol("n"), [&](int) { return dice_.between(0, 9); });
    const Sample m = leaf(sym::symbol("m"), [&](int) { return dice_.between(1, 6); });
    leaf(sym::coordinate(0, 12), [&](int) { return dice_.between(0, 11); });
    leaf(sym::coordinate(1, m.e), [&](int point) { return dice_.between(0, m.values[point] - 1); });
    leaf(sym::coordinate(2, n.e * 4 + 4), [&](int point) { return dice_.between(0, n.values[point] * 4 + 3); });
  }

  Sample draw(int depth) {
    if (depth == 0 || dice_.one_in(6)) return dice_.one_in(3) ? number(dice_.between(-8, 12)) : dice_.among(leaves_);
    const Sample a = draw(depth - 1);
    const Sample b = draw(depth - 1);
    const Sample divisor = dice_.one_in(4) ? leaves_[1] : number(dice_.among<Int>({1, 2, 3, 4, 6, 12}));
    switch (dice_.between(0, 7)) {
      case 0: return combined(a.e + b.e, a, b, std::plus());
      case 1: return combined(a.e - b.e, a, b, std::minus());
      case 2: return combined(a.e * b.e, a, b, std::multiplies());
      case 3: return combined(sym::min(a.e, b.e), a, b, std::ranges::min);
      case 4: return combined(sym::max(a.e, b.e), a, b, std::ranges::max);
      case 5: return combined(sym::floor_div(a.e, divisor.e), a, divisor, floored);
      case 6: return combined(sym::mod(a.e, divisor.e), a, divisor, [](Int x, Int y) { return x - floored(x, y) * y; });
      default: return combined(a.e * divisor.e, a, divisor, std::multiplies());
    }
  }

  Int evaluate(Expr e, int point) const {
    return sym::evaluate(e, [&](const sym::Atom& atom) {
      return std::ranges::find(leaves_, Expr::of(&atom), &Sample::e)->values[point];
    });
  }

 private:
  Sample leaf(Expr e, const std::function<Int(int)>& value_at) {
    Sample sample{e};
    for (int point = 0; point < points; ++point) sample.values.push_back(value_at(point));
    return leaves_.emplace_back(sample);
  }

  static Sample number(Int value) { return {value, Ints(points, value)}; }

  static Sample combined(Expr e, const Sample& a, const Sample& b, const std::function<Int(Int, Int)>& op) {
    Sample sample{e};
    std::ranges::transform(a.values, b.values, std::back_inserter(sample.values), op);
    return sample;
  }

  Dice dice_;
  std::vector<Sample> leaves_;
};

TEST(Expressions, SimplifiedFormsAndTheirFactsHoldAtEveryPoint) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    Sampler sampler(seed);
    const auto [e, values] = sampler.draw(4);
    SCOPED_TRACE(fmt::format("seed {}: {}", seed, e));
    const Expr recombined = sym::recombine(e);
    const bool is_nonnegative = sym::known_nonnegative(e);
    for (int point = 0; point < points; ++point) {
      const Int value = values[point];
      ASSERT_EQ(sampler.evaluate(e, point), value);
      ASSERT_EQ(sampler.evaluate(recombined, point), value);
      ASSERT_TRUE(e.range().low <= value && value <= e.range().high) << value;
      ASSERT_TRUE(value >= 0 || !is_nonnegative) << value;
      ASSERT_EQ(e.divisor() == 0 ? value : value % e.divisor(), 0);
    }
  }
}

TEST(Expressions, SplittingAnAxisAndJoiningItAgainLeavesNothing) {
  const Expr width = sym::symbol("width");
  const Expr row = sym::coordinate(0, 5);
  const Expr column = sym::coordinate(1, width);
  EXPECT_EQ(sym::floor_div(row * width + column, width), row);
  EXPECT_EQ(sym::mod(row * width + column, width), column);
  EXPECT_EQ(sym::recombine(sym::floor_div(column, 8) * 8 + sym::mod(column, 8)), column);
}

}  // namespace
}  // namespace ferrule
