// `ferrule.ops`: a function for each row of `ops.def`.
#include <nanobind/stl/pair.h>

#include "ferrule/error.hpp"
#include "graph.hpp"

namespace ferrule::python {
namespace {

using namespace nb::literals;

/// How a parameter's type looks in Python. Most cross as they are.
template <class T>
struct Crossing {
  using Given = T;
  static const T& from_python(const T& given) { return given; }
  static const T& to_python(const T& value) { return value; }
};

template <>
struct Crossing<DType> {
  using Given = nb::handle;
  static DType from_python(nb::handle given) { return to_dtype(given); }
};

template <>
struct Crossing<AxisChoice> {
  using Given = std::optional<std::variant<std::int64_t, Axes>>;
  static AxisChoice from_python(const Given& given) {
    if (!given) return std::nullopt;
    const auto* axis = std::get_if<std::int64_t>(&*given);
    return axis ? Axes{*axis} : std::get<Axes>(*given);
  }
  static std::optional<Axes> to_python(const AxisChoice& choice) { return choice.listed; }
};

template <class Mode>
  requires requires(Mode mode) { names_in(mode); }
struct Crossing<Mode> {
  using Given = std::string;
  static Mode from_python(const std::string& given) { return mode_named<Mode>(given); }
  static std::string to_python(Mode mode) {
    return detail::split_names(names_in(mode)).at(static_cast<std::size_t>(mode));
  }
};

template <class T>
using Given = typename Crossing<std::decay_t<T>>::Given;

template <class T>
decltype(auto) from_python(const Given<T>& given) {
  return Crossing<std::decay_t<T>>::from_python(given);
}

Value result_in_python(const Value& value) { return value; }
std::pair<Value, Value> result_in_python(const auto& two_values) {
  const auto& [first, second] = two_values;
  return {first, second};
}

template <class T>
nb::arg parameter(const char* name) {
  return nb::arg(name);
}

template <class T>
auto parameter(const char* name, const T& by_default) {
  if constexpr (detail::HasKeywords<T>) {
    return by_default;  // `define` makes a parameter of each field.
  } else {
    return nb::arg(name) = Crossing<T>::to_python(by_default);
  }
}

/// For an op whose last parameter is a struct of options. `i` counts the others, and `k` the fields.
template <class Result, class... Types, class Parameters, std::size_t... i, std::size_t... k>
void define_with_keywords(nb::module_& module, const char* name, const char* help, Result (*op)(Types...),
                          const Parameters& parameters, std::index_sequence<i...>, std::index_sequence<k...>) {
  const auto& defaults = std::get<sizeof...(i)>(parameters);
  using Options = std::decay_t<decltype(defaults)>;
  using Leading = std::tuple<Types...>;
  using Fields = decltype(defaults.fields());
  const std::vector<std::string> keywords = detail::split_names(Options::keywords);
  module.def(
      name,
      [op](const Given<std::tuple_element_t<i, Leading>>&... leading,
           const Given<std::tuple_element_t<k, Fields>>&... fields) {
        const Options options{from_python<std::tuple_element_t<k, Fields>>(fields)...};
        return result_in_python(op(from_python<std::tuple_element_t<i, Leading>>(leading)..., options));
      },
      std::get<i>(parameters)..., nb::kw_only(), parameter(keywords[k].c_str(), std::get<k>(defaults.fields()))...,
      help);
}

template <class Result, class... Types, class... Parameters>
void define(nb::module_& module, const char* name, const char* help, Result (*op)(Types...),
            const Parameters&... parameters) {
  constexpr std::size_t last = sizeof...(Parameters) - 1;
  using Last = std::tuple_element_t<last, std::tuple<Parameters...>>;
  if constexpr (detail::HasKeywords<Last>) {
    constexpr std::size_t fields = std::tuple_size_v<decltype(Last().fields())>;
    define_with_keywords(module, name, help, op, std::tie(parameters...), std::make_index_sequence<last>(),
                         std::make_index_sequence<fields>());
  } else {
    module.def(
        name, [op](const Given<Types>&... given) { return result_in_python(op(from_python<Types>(given)...)); },
        parameters..., help);
  }
}

using Values = std::vector<Value>;

std::pair<Values, Values> scan_with(const nb::callable& body, const Values& initial, const Values& inputs) {
  const ScanStep result = scan(initial, inputs, [&](const Values& carried, const Values& slices) {
    std::pair<Values, Values> step;
    if (!nb::try_cast(body(Values(carried), Values(slices)), step))
      throw ModelError("the body must give two lists of values: carried and collected");
    return ScanStep{step.first, step.second};
  });
  return {result.carried, result.collected};
}

Body body_of(const nb::callable& function) {
  return [&function](const Values& arguments) {
    Values results;
    if (!nb::try_cast(function(Values(arguments)), results)) throw ModelError("a body must give a list of values");
    return results;
  };
}

Values branch_with(const Value& condition, const nb::callable& if_true, const nb::callable& if_false,
                   const Values& operands) {
  return branch(condition, body_of(if_true), body_of(if_false), operands);
}

Values loop_with(const nb::callable& condition, const nb::callable& body, const Values& initial) {
  const auto holds = [&](const Values& carried) {
    const nb::object result = condition(Values(carried));
    if (!nb::isinstance<Value>(result)) throw ModelError("a condition must give one value");
    return nb::cast<Value>(result);
  };
  return while_loop(holds, body_of(body), initial);
}

Values pull_back_with(const nb::callable& function, const Values& inputs, const Values& cotangents,
                      const Values& results) {
  return pull_back(body_of(function), inputs, cotangents, results);
}

}  // namespace

void bind_ops(nb::module_& module) {
#define FERRULE_PYTHON_PARAMETER(type, name, ...) parameter<type>(#name __VA_OPT__(, __VA_ARGS__))
  // The cast picks the row's own function among overloads.
#define FERRULE_OP(Result, name, definition, help, ...)                                                             \
  define(module, #name, help, static_cast<Result (*)(FERRULE_EACH(FERRULE_PARAMETER, __VA_ARGS__))>(ferrule::name), \
         FERRULE_EACH(FERRULE_PYTHON_PARAMETER, __VA_ARGS__));
#include "ferrule/ops.def"
#undef FERRULE_OP
#undef FERRULE_PYTHON_PARAMETER

  module.def("min_size", min_size, "a"_a, "b"_a, "The smaller of two sizes.");
  module.def("max_size", max_size, "a"_a, "b"_a, "The larger of two sizes.");
  module.def(
      "scan", scan_with, "body"_a, "initial"_a, "inputs"_a,
      "Walks `inputs` along their first axis. `body(carried, slices)` is called once, and gives two lists: the next "
      "carried values, and values to collect. The result is the last carried values and the collected ones, stacked.");
  module.def("branch", branch_with, "condition"_a, "if_true"_a, "if_false"_a, "operands"_a = Values(),
             "Runs one of the two functions on `operands`. Each takes and gives a list of values.");
  module.def("while_loop", loop_with, "condition"_a, "body"_a, "initial"_a,
             "Replaces a list of values by `body(values)` for as long as `condition(values)` holds.");
  module.def("pull_back", pull_back_with, "function"_a, "inputs"_a, "cotangents"_a, "results"_a = Values(),
             "The gradients of `inputs`, from a cotangent for each value in the list `function(inputs)`. If that list "
             "is given as `results`, it is not computed again.");
  module.def("to_size", to_size, "x"_a, "may_be_negative"_a = false,
             "The only element of an integer tensor, as a size.");
  module.def("name_nodes", name_nodes, "graph"_a, "name"_a,
             "Gives the nodes that are built from now on this name in reports and errors. An empty one numbers them.");
}

}  // namespace ferrule::python
