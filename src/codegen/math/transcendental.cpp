#include "codegen/math/transcendental.hpp"

#include <map>

namespace ferrule::math {

Real function_of(Scalar op, const Real& x) {
  static const std::map<Scalar, Real (*)(const Real&)> functions{
      {Scalar::exp, exponential},
      {Scalar::log, logarithm},
      {Scalar::erf, error_function},
      {Scalar::sinh, hyperbolic_sine},
      {Scalar::cosh, hyperbolic_cosine},
      {Scalar::tanh, hyperbolic_tangent},
      {Scalar::asinh, inverse_hyperbolic_sine},
      {Scalar::acosh, inverse_hyperbolic_cosine},
      {Scalar::atanh, inverse_hyperbolic_tangent},
      {Scalar::asin, arcsine},
      {Scalar::acos, arccosine},
      {Scalar::atan, arctangent},
  };
  return functions.at(op)(x);
}

}  // namespace ferrule::math
