// Interval analysis. An input may hold any finite number, so a finding is a fault that no input avoids.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ops/decompose.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// A constant at or below this is there to mask something.
constexpr double mask_level = -1e9;

struct Range {
  double low = -INFINITY;
  double high = INFINITY;
  bool is_exact = false;  ///< Some element lies at each end, as in a constant.

  /// Some element is certainly no greater than `least()`, and some no less than `most()`.
  double least() const { return is_exact ? low : high; }
  double most() const { return is_exact ? high : low; }
  double sure_magnitude() const { return std::max(most(), -least()); }
};

Range spanning(std::initializer_list<double> ends, bool is_exact = false) {
  if (std::ranges::any_of(ends, [](double end) { return std::isnan(end); })) return {};
  return {std::min(ends), std::max(ends), is_exact};
}

Range either(const Range& a, const Range& b) { return spanning({a.low, a.high, b.low, b.high}); }

Range range_of(const Tensor& tensor) {
  Range range{INFINITY, -INFINITY, true};
  for (Int i = 0, size = tensor.size(); i < size; ++i) {
    const double value = to_double(element(tensor, i), tensor.dtype());
    if (!std::isfinite(value) || value <= mask_level) return {};
    range = {std::min(range.low, value), std::max(range.high, value), true};
  }
  return tensor.size() > 0 ? range : Range{};
}

double largest_in(DType dtype) { return dtype == DType::f16 ? 65504 : dtype == DType::f64 ? DBL_MAX : FLT_MAX; }

Range map_range(const Node& node, const Range& x, const Range& y) {
  const Scalar scalar = node.get<Scalar>("op");
  const auto at = [&](double a, double b = 0) {
    const std::array operands{Number{a}, Number{b}};
    return evaluate(scalar, DType::f64, DType::f64, std::span(operands).first(node.inputs.size())).real;
  };
  const auto corners = [&] {
    const bool is_exact = x.is_exact && y.is_exact && (x.low == x.high || y.low == y.high);
    return spanning({at(x.low, y.low), at(x.low, y.high), at(x.high, y.low), at(x.high, y.high)}, is_exact);
  };
  const auto magnitudes = [&] {
    return spanning({std::max({x.low, -x.high, 0.0}), std::max(-x.low, x.high)}, x.is_exact && x.low >= 0);
  };
  using enum Scalar;
  switch (scalar) {
    case cast: return x;
    case sin:
    case cos: return {-1, 1};
    case abs: return magnitudes();
    case sqrt:
    case log: return spanning({at(std::max(x.low, 0.0)), at(x.high)}, x.is_exact && x.low > 0);
    case neg:
    case exp:
    case tanh:
    case erf:
    case floor:
    case ceil:
    case round:
    case atan:
    case sinh:
    case asinh: return spanning({at(x.low), at(x.high)}, x.is_exact);
    case mul:
      if (node.input(0) == node.input(1))
        return spanning({std::pow(magnitudes().low, 2), std::pow(magnitudes().high, 2)});
      return corners();
    case div: return y.low > 0 || y.high < 0 ? corners() : Range{};
    case add:
    case sub:
    case min:
    case max: return corners();
    default: return {};
  }
}

class Linter {
 public:
  explicit Linter(const Traits& traits) : traits_(traits) {}

  void check(const Graph& graph) {
    std::vector<Range> ranges;
    for (const Node& node : graph.nodes()) {
      for (const auto& [name, value] : node.attributes) {
        if (const auto* inner = std::get_if<Subgraph>(&value)) check(decompose(**inner));
      }
      std::vector<Range> operands;
      for (const Value input : node.inputs) operands.push_back(ranges[input->id]);
      // Nothing is known after a fault, so that only its cause is reported.
      const std::size_t before = findings.size();
      const Range range = range_after(node, operands);
      if (is_float(node.dtype())) look_for_faults(node, operands, range);
      ranges.push_back(findings.size() == before ? range : Range{});
    }
  }

  std::vector<Finding> findings;

 private:
  static Range range_after(const Node& node, const std::vector<Range>& operands) {
    if (node.is(op::constant)) return range_of(node.get<Tensor>("value"));
    if (node.dtype() == DType::boolean) return {0, 1};
    if (!is_float(node.dtype()) || operands.empty()) return {};
    Range x = operands.front();
    if (is_map(&node, Scalar::select)) return either(operands[1], operands[2]);
    if (node.is(op::map)) return map_range(node, x, operands.back());
    if (node.is(op::contiguous)) return x;
    if (node.is(op::view) && node.find<double>("fill")) return either(x, spanning({node.get<double>("fill")}));
    if (node.is(op::view) || node.is(op::gather))
      return {x.low, x.high, x.is_exact && (x.low == x.high || node.find<Exprs>("inverse"))};
    if (node.is(op::concat)) {
      for (const Range& piece : operands) x = either(x, piece);
      return x;
    }
    if (!node.is(op::reduce) || node.get<Scalar>("op") == Scalar::mul) return {};
    const auto count = sym::product(part(node.input(0)->shape(), node.rank(), node.input(0)->rank())).constant();
    const double times = node.get<Scalar>("op") == Scalar::add ? static_cast<double>(count.value_or(0)) : 1;
    return count > 0 ? spanning({x.low * times, x.high * times}) : Range{};
  }

  void look_for_faults(const Node& node, const std::vector<Range>& operands, const Range& result) {
    if (node.is(op::contract)) {
      const DType dtype = traits_.type_of(node, false);
      for (const Range& operand : operands) {
        if (operand.sure_magnitude() <= largest_in(dtype)) continue;
        return note(
            node, "overflow",
            fmt::format("an operand reaches {:g}, which {} cannot hold", operand.sure_magnitude(), name_of(dtype)));
      }
    }
    if (!node.is(op::map) && !node.is(op::reduce)) return;
    const Scalar scalar = node.get<Scalar>("op");
    const Range& x = operands.back();
    const std::string_view name = info_of(scalar).name;
    const bool needs_unit = scalar == Scalar::asin || scalar == Scalar::acos || scalar == Scalar::atanh;
    // The logarithm of zeros and ones is a way to write a mask.
    const bool has_zero =
        (x.low == 0 && x.high == 0) || (x.is_exact && x.low * x.high == 0 && (scalar != Scalar::log || x.high != 1));
    if (((scalar == Scalar::sqrt || scalar == Scalar::log) && x.least() < 0) ||
        (scalar == Scalar::acosh && x.least() < 1)) {
      note(node, "nan", fmt::format("{} of a number that is at most {:g}", name, x.least()));
    } else if (needs_unit && x.sure_magnitude() > 1) {
      note(node, "nan", fmt::format("{} of a number outside [-1, 1]", name));
    } else if ((scalar == Scalar::div || scalar == Scalar::log) && has_zero) {
      note(node, "infinity", scalar == Scalar::div ? "division by zero" : "log of zero");
    } else if (result.sure_magnitude() > largest_in(node.dtype())) {
      note(node, "overflow",
           fmt::format("{} reaches {:g}, which {} cannot hold", name, result.sure_magnitude(), name_of(node.dtype())));
    }
  }

  void note(const Node& node, const char* kind, std::string message) {
    findings.push_back({node.source, kind, std::move(message)});
  }

  const Traits& traits_;
};

}  // namespace

std::vector<Finding> lint_numerics(const Graph& graph, const Traits& traits) {
  Linter linter(traits);
  linter.check(decompose(graph));
  return linter.findings;
}

}  // namespace ferrule::passes
