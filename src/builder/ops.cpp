#include "ferrule/ops.hpp"

#include <algorithm>
#include <cmath>

#include "builder/operation.hpp"
#include "ops/host.hpp"
#include "ops/spectrum.hpp"

namespace ferrule {

using detail::Access;
using detail::expressions_of;
using detail::Operation;

namespace {

/// Calls a function of the internal vocabulary on `x` and settings that are no tensors.
template <class Function, class... Settings>
Value lifted(std::string_view name, Function function, const Value& x, const Settings&... settings) {
  return Operation(name, x).build([&](ir::Builder& b) { return function(b, Access::node(x), settings...); });
}

Value unary(Scalar op, const Value& x) {
  return lifted(info_of(op).name, [op](ir::Builder& b, ir::Value node) { return ir::map(b, op, {node}); }, x);
}

const Value* first_value(const Operand& x, const Operand& y) {
  const Value* value = std::get_if<Value>(&x.content);
  return value ? value : std::get_if<Value>(&y.content);
}

ir::Value node_of(ir::Builder& b, const Operation& operation, const Operand& operand, DType number_type) {
  const Value* value = std::get_if<Value>(&operand.content);
  return value ? operation.node(*value) : detail::exact_scalar(b, std::get<double>(operand.content), number_type);
}

Value binary(Scalar op, const Operand& x, const Operand& y) {
  const Value* typed = first_value(x, y);
  if (!typed) fail("{}: one operand must be a value, but both are numbers", info_of(op).name);
  const Operation operation(info_of(op).name, *typed);
  return operation.build([&](ir::Builder& b) {
    const ir::Value left = node_of(b, operation, x, typed->dtype());
    const ir::Value right = node_of(b, operation, y, typed->dtype());
    return op == Scalar::min || op == Scalar::max ? fair_extremum(b, op, left, right) : ir::map(b, op, {left, right});
  });
}

Value reduction(std::string_view name, Scalar op, const Value& x, const Axes& axes, bool keep_axes) {
  // As PyTorch's `max(dim)`.
  const bool first_wins = (op == Scalar::min || op == Scalar::max) && axes.size() == 1;
  const auto reduce = first_wins ? ir::first_extremum : ir::reduce;
  return lifted(name, [&](ir::Builder& b, ir::Value node) { return reduce(b, op, node, axes, keep_axes); }, x);
}

ir::Value reshape_with_rest(ir::Builder& b, ir::Value x, Exprs shape) {
  if (std::ranges::count(shape, Expr(-1)) > 1) fail("only one size can be -1");
  if (const auto rest = std::ranges::find(shape, Expr(-1)); rest != shape.end()) {
    *rest = 1;
    const Expr others = sym::product(shape);
    if (others.range().high <= 0) fail("-1 needs the other sizes to be positive");
    *rest = sym::floor_div(x->elements(), others);
  }
  return ir::reshape(b, x, shape);
}

ir::Window window_of(const ConvOptions& options, int position_axes) {
  const auto for_each_axis = [&](std::string_view name, const Ints& given, Int least) {
    if (given.empty()) return Ints(position_axes, least);
    if (std::ssize(given) != position_axes || std::ranges::min(given) < least) {
      fail("{} needs {} entries of at least {}, not {}", name, position_axes, least, given);
    }
    return given;
  };
  const Ints padding = for_each_axis("padding", options.padding, 0);
  const Exprs sides(padding.begin(), padding.end());
  return {for_each_axis("strides", options.strides, 1), for_each_axis("dilations", options.dilations, 1), sides, sides};
}

/// The mask, the window and the key padding as one. Null if there is none.
ir::Value whole_mask(ir::Builder& b, const Operation& operation, ir::Value q, ir::Value k,
                     const AttentionOptions& options) {
  if (q->rank() < 2 || k->rank() < 2) fail("its operands need at least 2 axes");
  ir::Value mask = options.mask ? operation.node(*options.mask) : nullptr;
  const auto keep_only = [&](ir::Value kept) {
    const double dropped = mask && is_float(mask->dtype()) ? -std::numeric_limits<double>::infinity() : 0;
    mask = mask ? ir::where(b, kept, mask, dropped) : kept;
  };
  if (options.window > 0) {
    const ir::Shape shape{q->extent(-2), k->extent(-2)};
    const Exprs at = ir::coordinates_of(shape);
    keep_only(ir::less(b, ir::index(b, shape, shape[1] - shape[0] + at[0] - at[1]), ir::index(b, {}, options.window)));
  }
  if (options.key_padding) {
    ir::Value kept = operation.node(*options.key_padding);
    if (kept->rank() != 2 || kept->dtype() != DType::boolean || q->rank() < 3) {
      fail("key_padding must be bool[batch, keys], not {}", to_string(kept->type));
    }
    while (kept->rank() < q->rank()) kept = ir::unsqueeze(b, kept, 1);
    keep_only(kept);
  }
  return mask;
}

}  // namespace

Dim min_size(Dim a, Dim b) { return Access::dim(sym::min(Access::expression(a), Access::expression(b))); }
Dim max_size(Dim a, Dim b) { return Access::dim(sym::max(Access::expression(a), Access::expression(b))); }

Value operator+(const Operand& x, const Operand& y) { return binary(Scalar::add, x, y); }
Value operator-(const Operand& x, const Operand& y) { return binary(Scalar::sub, x, y); }
Value operator*(const Operand& x, const Operand& y) { return binary(Scalar::mul, x, y); }
Value operator/(const Operand& x, const Operand& y) { return binary(Scalar::div, x, y); }
Value operator-(const Value& x) { return unary(Scalar::neg, x); }
Value pow(const Operand& x, const Operand& y) { return binary(Scalar::pow, x, y); }
Value fmod(const Operand& x, const Operand& y) { return binary(Scalar::rem, x, y); }
Value minimum(const Operand& x, const Operand& y) { return binary(Scalar::min, x, y); }
Value maximum(const Operand& x, const Operand& y) { return binary(Scalar::max, x, y); }
Value abs(const Value& x) { return unary(Scalar::abs, x); }
Value floor(const Value& x) { return unary(Scalar::floor, x); }
Value round(const Value& x) { return unary(Scalar::round, x); }
Value sqrt(const Value& x) { return unary(Scalar::sqrt, x); }
Value exp(const Value& x) { return unary(Scalar::exp, x); }
Value log(const Value& x) { return lifted("log", ir::stable_log, x); }
Value sin(const Value& x) { return unary(Scalar::sin, x); }
Value cos(const Value& x) { return unary(Scalar::cos, x); }
Value tan(const Value& x) { return unary(Scalar::tan, x); }
Value atan(const Value& x) { return unary(Scalar::atan, x); }
Value ceil(const Value& x) { return unary(Scalar::ceil, x); }
Value asin(const Value& x) { return unary(Scalar::asin, x); }
Value acos(const Value& x) { return unary(Scalar::acos, x); }
Value sinh(const Value& x) { return unary(Scalar::sinh, x); }
Value cosh(const Value& x) { return unary(Scalar::cosh, x); }
Value asinh(const Value& x) { return unary(Scalar::asinh, x); }
Value acosh(const Value& x) { return unary(Scalar::acosh, x); }
Value atanh(const Value& x) { return unary(Scalar::atanh, x); }
Value tanh(const Value& x) { return unary(Scalar::tanh, x); }
Value erf(const Value& x) { return unary(Scalar::erf, x); }
Value cast(const Value& x, DType dtype) { return lifted("cast", ir::cast, x, dtype); }

Value equal(const Operand& x, const Operand& y) { return binary(Scalar::eq, x, y); }
Value not_equal(const Operand& x, const Operand& y) { return binary(Scalar::ne, x, y); }
Value less(const Operand& x, const Operand& y) { return binary(Scalar::lt, x, y); }
Value less_equal(const Operand& x, const Operand& y) { return binary(Scalar::le, x, y); }
Value operator&(const Operand& x, const Operand& y) { return binary(Scalar::bit_and, x, y); }
Value operator|(const Operand& x, const Operand& y) { return binary(Scalar::bit_or, x, y); }
Value operator^(const Operand& x, const Operand& y) { return binary(Scalar::bit_xor, x, y); }
Value operator~(const Value& x) { return unary(Scalar::bit_not, x); }

Value where(const Value& condition, const Operand& x, const Operand& y) {
  const Value* typed = first_value(x, y);
  const DType dtype = typed ? typed->dtype() : DType::f32;
  const Operation operation("where", condition);
  return operation.build([&](ir::Builder& b) {
    const ir::Value chosen = node_of(b, operation, x, dtype);
    return ir::where(b, operation.node(condition), chosen, node_of(b, operation, y, dtype));
  });
}

Value reshape(const Value& x, const std::vector<Dim>& shape) {
  return lifted("reshape", reshape_with_rest, x, expressions_of(shape));
}

Value transpose(const Value& x, const Axes& order) { return lifted("transpose", ir::transpose, x, order); }

Value broadcast_to(const Value& x, const std::vector<Dim>& shape) {
  return lifted("broadcast_to", ir::broadcast_to, x, expressions_of(shape));
}

Value unsqueeze(const Value& x, std::int64_t axis) { return lifted("unsqueeze", ir::unsqueeze, x, axis); }
Value squeeze(const Value& x, std::int64_t axis) { return lifted("squeeze", ir::squeeze, x, axis); }

Value slice(const Value& x, std::int64_t axis, std::optional<Dim> start, std::optional<Dim> stop, std::int64_t step) {
  return Operation("slice", x).build([&](ir::Builder& b) {
    const ir::Value node = Access::node(x);
    const Expr extent = node->extent(ir::checked_axis(axis, node->rank()));
    const Expr first = start ? Access::expression(*start) : Expr(step > 0 ? 0 : -1);
    const Expr end = stop ? Access::expression(*stop) : (step > 0 ? extent : -extent - 1);
    const ir::Value taken = ir::slice_range(b, node, axis, first, end, step);
    if (step > 0 || first.range().low >= -1) return taken;
    // Going backwards from before the front, ONNX takes the first element and Python takes none.
    return ir::slice(b, taken, axis, 0, sym::min(taken->extent(axis), sym::max(first + extent + 1, 0)));
  });
}

Value pad(const Value& x, std::int64_t axis, Dim before, Dim after, double fill) {
  return lifted(
      "pad",
      [&](ir::Builder& b, ir::Value node) {
        // An infinity stands for the end of an integer's range, as the padding of a maximum needs.
        if (!std::isinf(fill)) detail::check_exact(fill, node->dtype());
        Exprs front(node->rank(), 0);
        Exprs back(node->rank(), 0);
        const int along = ir::checked_axis(axis, node->rank());
        front[along] = Access::expression(before);
        back[along] = Access::expression(after);
        return ir::pad(b, node, front, back, fill);
      },
      x);
}

Value repeat(const Value& x, std::int64_t count, std::int64_t axis) {
  return lifted(
      "repeat",
      [&](ir::Builder& b, ir::Value node) {
        if (count < 1) fail("the count must be positive, not {}", count);
        const int along = ir::checked_axis(axis, node->rank());
        ir::View how{.shape = node->shape()};
        how.shape[along] *= count;
        how.index = ir::coordinates_of(how.shape);
        how.index[along] = sym::floor_div(how.index[along], count);
        return view(b, node, how);
      },
      x);
}

Value concat(const std::vector<Value>& pieces, std::int64_t axis) {
  if (pieces.empty()) fail("concat: there must be at least one piece");
  const Operation operation("concat", pieces.front());
  return operation.build([&](ir::Builder& b) {
    ir::Values nodes;
    for (const Value& piece : pieces) nodes.push_back(operation.node(piece));
    return ir::concat(b, nodes, axis);
  });
}

Value narrow(const Value& x, std::int64_t axis, Dim start, Dim length) {
  const Operation operation("narrow", x);
  return operation.build([&](ir::Builder& b) {
    return ir::slice(b, operation.node(x), axis, Access::expression(start), Access::expression(length));
  });
}

Value sum(const Value& x, const Axes& axes, bool keep_axes) {
  return reduction("sum", Scalar::add, x, axes, keep_axes);
}
Value prod(const Value& x, const Axes& axes, bool keep_axes) {
  return reduction("prod", Scalar::mul, x, axes, keep_axes);
}
Value mean(const Value& x, const Axes& axes, bool keep_axes) { return lifted("mean", ir::mean, x, axes, keep_axes); }
Value min(const Value& x, const Axes& axes, bool keep_axes) {
  return reduction("min", Scalar::min, x, axes, keep_axes);
}
Value max(const Value& x, const Axes& axes, bool keep_axes) {
  return reduction("max", Scalar::max, x, axes, keep_axes);
}

Value argmax(const Value& x, std::int64_t axis, bool keep_axis) {
  return Operation("argmax", x).build([&](ir::Builder& b) {
    const ir::Value node = Access::node(x);
    b.require(node->extent(ir::checked_axis(axis, node->rank())) - 1, "an empty axis has no maximum");
    return ir::arg_extremum(b, Scalar::max, node, axis, keep_axis);
  });
}

Value cumsum(const Value& x, std::int64_t axis) {
  return lifted(
      "cumsum", [&](ir::Builder& b, ir::Value node) { return ir::cumulative(b, Scalar::add, node, axis); }, x);
}

Value fft(const Value& x) {
  const Value pairs = pad(unsqueeze(x, -1), -1, 0, 1);
  return lifted("fft", ir::fourier, pairs, false);
}

Peaks welch_peaks(const Value& spectrum, std::int64_t count) {
  std::pair<ir::Value, ir::Value> peaks;
  const Value bins = lifted(
      "welch_peaks",
      [&](ir::Builder& b, ir::Value node) {
        peaks = ir::welch_peaks(b, node, count);
        return peaks.first;
      },
      spectrum);
  return {bins, Access::value(Access::state(spectrum), peaks.second)};
}

Value relu(const Value& x) { return lifted("relu", ir::relu, x); }
Value sigmoid(const Value& x) { return lifted("sigmoid", ir::sigmoid, x); }
Value silu(const Value& x) { return lifted("silu", ir::silu, x); }
Value gelu(const Value& x, bool tanh_approximation) { return lifted("gelu", ir::gelu, x, tanh_approximation); }
Value softmax(const Value& x, std::int64_t axis) { return lifted("softmax", ir::softmax, x, axis); }
Value log_softmax(const Value& x, std::int64_t axis) { return lifted("log_softmax", ir::log_softmax, x, axis); }
Value layer_norm(const Value& x, double epsilon) { return lifted("layer_norm", ir::layer_norm, x, -1, epsilon); }
Value rms_norm(const Value& x, double epsilon) { return lifted("rms_norm", ir::rms_norm, x, -1, epsilon); }

Value matmul(const Value& x, const Value& y) {
  const Operation operation("matmul", x);
  return operation.build([&](ir::Builder& b) { return ir::matmul(b, operation.node(x), operation.node(y)); });
}

Value conv(const Value& x, const Value& weights, const ConvOptions& options) {
  const Operation operation("conv", x);
  return operation.build([&](ir::Builder& b) {
    const ir::Value image = operation.node(x);
    if (image->rank() < 3) fail("the input must be [batch, channels, positions...], not {}", to_string(image->type));
    return ir::conv(b, image, operation.node(weights), window_of(options, image->rank() - 2), options.groups);
  });
}

namespace {
Value pool(const char* name, bool takes_max, const Value& x, const Axes& kernel, const PoolOptions& options) {
  const Operation operation(name, x);
  return operation.build([&](ir::Builder& b) {
    const ir::Value image = operation.node(x);
    if (image->rank() != std::ssize(kernel) + 2 || kernel.empty())
      fail("a kernel of {} cannot slide over {}", kernel, to_string(image->type));
    const ir::Window window =
        window_of({options.strides.empty() ? kernel : options.strides, options.padding}, image->rank() - 2);
    const double fill = takes_max ? to_double(lowest_of(image->dtype()), image->dtype()) : 0;
    const ir::Value windows = ir::windows(b, image, ir::Shape(kernel.begin(), kernel.end()), window, fill);
    Ints taps;
    for (int axis = image->rank(); axis < windows->rank(); ++axis) taps.push_back(axis);
    return takes_max ? ir::first_extremum(b, Scalar::max, windows, taps) : ir::mean(b, windows, taps);
  });
}
}  // namespace

Value max_pool(const Value& x, const Axes& kernel, const PoolOptions& options) {
  return pool("max_pool", true, x, kernel, options);
}

Value average_pool(const Value& x, const Axes& kernel, const PoolOptions& options) {
  return pool("average_pool", false, x, kernel, options);
}

Value attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options) {
  const Operation operation("attention", q);
  return operation.build([&](ir::Builder& b) {
    if (options.window < 0 || !(options.soft_cap >= 0)) fail("the window and the soft cap cannot be negative");
    if (std::isinf(options.soft_cap)) fail("the soft cap must be finite. Give 0 for none");
    const ir::Value mask = whole_mask(b, operation, operation.node(q), operation.node(k), options);
    return ir::attention(b, operation.node(q), operation.node(k), operation.node(v),
                         {.scale = options.scale,
                          .mask = mask,
                          .causal = options.causal || options.window > 0,
                          .soft_cap = options.soft_cap});
  });
}

}  // namespace ferrule
