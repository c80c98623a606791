// Short Fourier transforms as straight-line code, which each back end spells in its own language.
#pragma once

#include <vector>

#include "base/number.hpp"

namespace ferrule::codegen {

/// Values are real, and numbered: first the parts of each input point, and then the result of each step.
struct Butterfly {
  struct Step {
    enum class Kind : std::uint8_t {
      add,
      subtract,
      scale,       ///< `a * factor`
      add_scaled,  ///< `a * factor + b`, rounded once.
    };
    Kind kind;
    int a;
    int b = 0;
    double factor = 0;
  };
  struct Point {
    int re;
    int im;
  };

  std::vector<Step> steps;
  std::vector<Point> results;
};

/// The forward transform of `radix` points.
Butterfly butterfly_of(Int radix);

}  // namespace ferrule::codegen
