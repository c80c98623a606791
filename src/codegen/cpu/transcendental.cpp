// Coefficients come lowest power first. Those written as decimals are minimax fits of relative error.
#include <limits>
#include <numbers>

#include "codegen/cpu/arithmetic.hpp"

namespace ferrule::cpu {
namespace {

using Coefficients = std::vector<double>;

Operand polynomial(Function& f, const Operand& x, const Coefficients& coefficients, double scale = 1) {
  const Type type = x.type.times(1);
  Operand sum = real(coefficients.back() * scale, type);
  for (auto next = coefficients.rbegin() + 1; next != coefficients.rend(); ++next)
    sum = f.fma(sum, x, real(*next * scale, type));
  return sum;
}

/// 1 / n! for n up to `last`.
Coefficients inverse_factorials(int last) {
  Coefficients terms{1};
  for (int n = 1; n <= last; ++n) terms.push_back(terms.back() / n);
  return terms;
}

// Written so that each half is one instruction, and NaN passes through.
Operand clamp(Function& f, const Operand& x, double low, double high) {
  const Operand least = real(low, x.type.times(1));
  const Operand most = real(high, x.type.times(1));
  const Operand above = f.select(f.compare("fcmp ogt", least, x), least, x);
  return f.select(f.compare("fcmp olt", most, above), most, above);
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
constexpr double infinity = std::numeric_limits<double>::infinity();

/// n and m such that a positive x is 2^n m, with m near 1.
std::pair<Operand, Operand> exponent_and_mantissa(Function& f, const Operand& x) {
  constexpr Int root_half = 0x3f3504f3;
  const Operand is_subnormal = f.compare("fcmp olt", x, real(0x1p-126));
  const Operand bits = f.convert("bitcast", f.select(is_subnormal, f.binary("fmul", x, real(0x1p23)), x), "i32");
  const Operand exponent = f.binary("ashr", f.sub(bits, integer(root_half, i32)), integer(23, i32));
  const Operand m = f.convert("bitcast", f.sub(bits, f.binary("shl", exponent, integer(23, i32))), "float");
  return {f.binary("fsub", f.convert("sitofp", exponent, "float"), f.select(is_subnormal, real(23), real(0))), m};
}

/// ln m = 2 atanh((m - 1) / (m + 1)), to so many terms.
Operand logarithm_near_one(Function& f, const Operand& m, int terms) {
  const Operand one = real(1, m.type.times(1));
  const Operand s = f.binary("fdiv", f.binary("fsub", m, one), f.binary("fadd", m, one));
  Coefficients series(terms);
  for (int term = 0; term < terms; ++term) series[term] = 2.0 / (2 * term + 1);
  return f.binary("fmul", s, polynomial(f, f.binary("fmul", s, s), series));
}

Operand wide(double value) { return real(value, {"double"}); }
Operand widened(Function& f, const Operand& x) { return f.convert("fpext", x, "double"); }
// Adding this rounds an f64 to an integer, which then stands in the low bits.
constexpr double wide_shifter = 0x1.8p52;

// With x = r + (n + phase) pi, both functions are sin r, whose sign alternates with n.
Partial sinusoid(Function& f, const Operand& x, double phase) {
  constexpr double pi_low = 0x1.1a62633145c07p-53;  // What f64 lacks of pi.
  const Operand angle = widened(f, x);
  const Operand shifted = f.binary("fadd", f.fma(angle, wide(std::numbers::inv_pi), wide(-phase)), wide(wide_shifter));
  const Operand turns = f.binary("fadd", f.binary("fsub", shifted, wide(wide_shifter)), wide(phase));
  const Operand r = f.fma(turns, wide(-pi_low), f.fma(turns, wide(-std::numbers::pi), angle));
  const Coefficients all = inverse_factorials(13);
  Coefficients odd;
  for (std::size_t n = 1; n < all.size(); n += 2) odd.push_back(n % 4 == 1 ? all[n] : -all[n]);
  const Operand value = f.binary("fmul", r, polynomial(f, f.binary("fmul", r, r), odd));
  const Operand sign = f.binary("shl", f.convert("bitcast", shifted, "i64"), 63);
  const Operand bits = f.binary("xor", f.convert("bitcast", value, "i64"), sign);
  return {f.convert("fptrunc", f.convert("bitcast", bits, "double"), "float"),
          f.compare("fcmp uge", f.intrinsic("fabs", {x}), real(0x1p40))};
}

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

Operand logarithm(Function& f, const Operand& x) {
  const auto [n, m] = exponent_and_mantissa(f, x);
  Operand result = f.fma(n, real(ln2_high), f.fma(n, real(ln2_low), logarithm_near_one(f, m, 5)));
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

Partial sine(Function& f, const Operand& x) { return sinusoid(f, x, 0); }
Partial cosine(Function& f, const Operand& x) { return sinusoid(f, x, -0.5); }

// 2^(y log2 x). The product magnifies the logarithm's error, so that needs f64.
Partial power(Function& f, const Operand& x, const Operand& y) {
  const auto [n, m] = exponent_and_mantissa(f, x);
  const Operand log2 = f.fma(logarithm_near_one(f, widened(f, m), 7), wide(std::numbers::log2e), widened(f, n));
  const Operand t = clamp(f, f.binary("fmul", widened(f, y), log2), -200, 200);
  const Operand shifter = wide(wide_shifter + 1023);
  const Operand shifted = f.binary("fadd", t, shifter);
  const Operand r = f.binary("fmul", f.binary("fsub", t, f.binary("fsub", shifted, shifter)), wide(std::numbers::ln2));
  const Operand scale = f.convert("bitcast", f.binary("shl", f.convert("bitcast", shifted, "i64"), 52), "double");
  const Operand value = f.convert("fptrunc", f.binary("fmul", polynomial(f, r, inverse_factorials(9)), scale), "float");

  // Zeros are common, after a ReLU and in masked lanes.
  const Operand is_zero = f.binary("and", f.compare("icmp eq", f.convert("bitcast", x, "i32"), integer(0, i32)),
                                   f.compare("fcmp ogt", y, real(0)));
  const Operand is_finite = f.binary("and", f.compare("fcmp olt", x, real(infinity)),
                                     f.compare("fcmp olt", f.intrinsic("fabs", {y}), real(infinity)));
  const Operand is_covered = f.binary("and", is_finite, f.binary("or", is_zero, f.compare("fcmp ogt", x, real(0))));
  return {f.select(is_zero, real(0), value), f.binary("xor", is_covered, integer(1, i1))};
}

}  // namespace ferrule::cpu
