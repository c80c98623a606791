// ONNX Runtime draws from the C++ library's default engine and distributions, so on Linux these give its numbers.
#include <random>

#include "base/number.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::runtime {
namespace {

template <class Real>
void draw(std::span<double> values, std::minstd_rand0& engine, bool is_normal, double first, double second) {
  std::normal_distribution<Real> normal(first, is_normal ? second : 1);
  std::uniform_real_distribution<Real> uniform(first, is_normal ? first : second);
  for (double& value : values) value = is_normal ? normal(engine) : uniform(engine);
}

}  // namespace

Tensor ort_draws(std::span<const Tensor> operands, bool is_normal) {
  std::minstd_rand0 engine(element(operands[0], 0).integer);
  const Int count = element(operands[1], 0).integer;
  const Tensor result(DType::f64, {count + 1});
  (operands[2].dtype() == DType::f64 ? draw<double> : draw<float>)(result.values<double>().first(count), engine,
                                                                   is_normal, element(operands[2], 0).real,
                                                                   element(operands[3], 0).real);
  // The state is the number before the next. Printing the engine would give it too, and add 300 kB of locales to
  // artifacts.
  constexpr std::uint64_t inverse_multiplier = 1'407'677'000;
  static_assert(inverse_multiplier * std::minstd_rand0::multiplier % std::minstd_rand0::modulus == 1);
  result.values<double>().back() = static_cast<double>(engine() * inverse_multiplier % std::minstd_rand0::modulus);
  return result;
}

}  // namespace ferrule::runtime
