#pragma once

#include <string>
#include <string_view>

#include "ferrule/model.hpp"

namespace ferrule {

enum class Verdict : std::uint8_t {
  agrees,
  differs,
  nan,       ///< The node gives NaN that reaches a result, whether or not the reference does too.
  overflow,  ///< The node's result is too large for half precision.
};
FERRULE_API std::string_view name_of(Verdict verdict);

struct Verification {
  Verdict verdict = Verdict::agrees;
  std::string node;  ///< The first node at fault.
  double error = 0;  ///< The relative L2 difference at that node, or else the largest among the outputs.
  double tolerance = 0;
  std::string message;
};

/// Compares compiled code with the reference interpreter, on host tensors and fresh state. If an output or the next
/// state differs or holds NaN, the model is compiled again with every node's result as an output, to find the first at
/// fault.
FERRULE_API Verification verify(const Source& source, const Feeds& feeds,
                                const CompileOptions& options = CompileOptions::from_env());

}  // namespace ferrule
