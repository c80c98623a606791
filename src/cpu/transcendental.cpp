// The coefficients are minimax fits of relative error, lowest power first.
#include <limits>
#include <numbers>

#include "cpu/arithmetic.hpp"

namespace ferrule::cpu {
namespace {

using Coefficients = std::vector<double>;

Operand polynomial(Function& f, const Operand& x, const Coefficients& coefficients, double scale = 1) {
  Operand sum = real(coefficients.back() * scale);
  for (auto next = coefficients.rbegin() + 1; next != coefficients.rend(); ++next)
    sum = f.fma(sum, x, real(*next * scale));
  return sum;
}

// Written so that each half is one instruction, and NaN passes through.
Operand clamp(Function& f, const Operand& x, double low, double high) {
  const Operand above = f.select(f.compare("fcmp ogt", real(low), x), real(low), x);
  return f.select(f.compare("fcmp olt", real(high), above), real(high), above);
}

/// x P(x^2) / Q(x^2), for a function that is 1 from `limit` on.
Operand odd_saturating(Function& f, const Operand& x, double limit, const Coefficients& above,
                       const Coefficients& below) {
  const Operand t = clamp(f, x, -limit, limit);
  const Operand square = f.binary("fmul", t, t);
  const Operand numerator = f.binary("fmul", t, polynomial(f, square, above));
  return clamp(f, f.binary("fdiv", numerator, polynomial(f, square, below)), -1, 1);
}

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double ln2_high = 0.693359375;
constexpr double ln2_low = std::numbers::ln2 - ln2_high;

}  // namespace

// e^x = 2^n e^r. Scaling by 2^(n - 1) lets n reach 128, and makes n = -126 give zero.
Operand exponential(Function& f, const Operand& x) {
  const Operand t = clamp(f, x, -87.6, 88.8);
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  const Operand shifter = real(0x1.8p23 + 126);
  const Operand shifted = f.fma(t, real(std::numbers::log2e), shifter);
  const Operand n = f.binary("fsub", shifted, shifter);
  const Operand r = f.fma(n, real(-ln2_low), f.fma(n, real(-ln2_high), t));
  const Operand scale = f.binary("shl", f.convert("bitcast", shifted, "i32"), integer(23, i32));
  const Operand doubled = polynomial(f, r, {1, 0.999999707, 0.499991495, 0.166676363, 0.0418979392, 0.00829031325}, 2);
  return f.binary("fmul", doubled, f.convert("bitcast", scale, "float"));
}

// x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
Operand logarithm(Function& f, const Operand& x) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr Int root_half = 0x3f3504f3;
  const Operand is_subnormal = f.compare("fcmp olt", x, real(0x1p-126));
  const Operand bits = f.convert("bitcast", f.select(is_subnormal, f.binary("fmul", x, real(0x1p23)), x), "i32");
  const Operand exponent = f.binary("ashr", f.sub(bits, integer(root_half, i32)), integer(23, i32));
  const Operand m = f.convert("bitcast", f.sub(bits, f.binary("shl", exponent, integer(23, i32))), "float");
  const Operand n = f.binary("fsub", f.convert("sitofp", exponent, "float"), f.select(is_subnormal, real(23), real(0)));
  const Operand s = f.binary("fdiv", f.binary("fsub", m, real(1)), f.binary("fadd", m, real(1)));
  const Operand series = polynomial(f, f.binary("fmul", s, s), {2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9});
  Operand result = f.fma(n, real(ln2_high), f.fma(n, real(ln2_low), f.binary("fmul", s, series)));
  result = f.select(f.compare("fcmp oeq", x, real(infinity)), x, result);
  result = f.select(f.compare("fcmp oeq", x, real(0)), real(-infinity), result);
  return f.select(f.compare("fcmp ult", x, real(0)), real(std::numeric_limits<double>::quiet_NaN()), result);
}

Operand hyperbolic_tangent(Function& f, const Operand& x) {
  return odd_saturating(f, x, 9, {1, 0.133810267, 0.00349558867, 2.06090899e-05, 1.33546711e-08},
                        {1, 0.467143416, 0.025876984, 0.000328563561, 7.77656226e-07});
}

Operand error_function(Function& f, const Operand& x) {
  return odd_saturating(f, x, 4.25,
                        {1.12837911, 0.190407142, 0.052748818, 0.00376564753, 0.000284883659, 2.05008519e-06},
                        {1, 0.502076685, 0.114109397, 0.0149692772, 0.00116254343, 3.80917409e-05});
}

}  // namespace ferrule::cpu
