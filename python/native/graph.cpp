// `Dim`, `Value` with its operators, and `Graph`.
#include "graph.hpp"

#include <nanobind/operators.h>

#include <algorithm>
#include <functional>

#include "ferrule/error.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

using namespace nb::literals;

/// A size that is a number is a plain `int`.
nb::object to_python(const Dim& dim) { return dim.size() ? nb::cast(*dim.size()) : nb::cast(dim); }

template <class Function>
void def_arithmetic(nb::class_<Dim>& type, const char* name, const char* reflected, Function function) {
  type.def(name, [=](const Dim& a, const Dim& b) { return to_python(function(a, b)); }, nb::is_operator());
  type.def(reflected, [=](const Dim& b, const Dim& a) { return to_python(function(a, b)); }, nb::is_operator());
}

void bind_dim(nb::module_& module) {
  nb::class_<Dim> type(module, "Dim", "The size of an axis: a number, a named symbol, or arithmetic on them.");
  type.def(nb::init_implicit<std::int64_t>())
      .def(nb::init_implicit<std::string>())
      .def(
          "__eq__", [](const Dim& a, const Dim& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Dim& self) { return nb::hash(self.size() ? to_python(self) : to_str(self.text())); })
      .def("__neg__", [](const Dim& self) { return to_python(Dim(0) - self); })
      .def("__repr__", &Dim::text);
  def_arithmetic(type, "__add__", "__radd__", std::plus<Dim>());
  def_arithmetic(type, "__sub__", "__rsub__", std::minus<Dim>());
  def_arithmetic(type, "__mul__", "__rmul__", std::multiplies<Dim>());
  def_arithmetic(type, "__floordiv__", "__rfloordiv__", std::divides<Dim>());
}

nb::tuple shape_of(const Value& value) {
  nb::list sizes;
  for (const Dim& dim : value.shape()) sizes.append(to_python(dim));
  return nb::tuple(sizes);
}

std::string describe(const Value& value) {
  std::string sizes;
  for (const Dim& dim : value.shape()) sizes += (sizes.empty() ? "" : ", ") + dim.text();
  return "Value(" + std::string(name_of(value.dtype())) + "[" + sizes + "])";
}

Value sliced(const Value& x, std::int64_t axis, nb::handle range) {
  std::optional<Dim> start, stop;
  std::optional<std::int64_t> step;
  if (!nb::try_cast(range.attr("start"), start) || !nb::try_cast(range.attr("stop"), stop) ||
      !nb::try_cast(range.attr("step"), step)) {
    throw ModelError("the ends of a slice must be integers or sizes, and its step an integer");
  }
  return slice(x, axis, start, stop, step.value_or(1));
}

Value picked(const Value& x, std::int64_t axis, nb::handle index) {
  std::int64_t position = 0;
  if (nb::isinstance<nb::bool_>(index) || !nb::try_cast(index, position)) {
    throw ModelError("a subscript holds integers, slices, None and one '...'; for a tensor of indices, use ops.gather");
  }
  const Value piece = slice(x, axis, position, position == -1 ? std::nullopt : std::optional(Dim(position) + 1));
  if (piece.shape()[axis] == 0) {
    throw ModelError("the index " + std::to_string(position) + " is out of range for " + describe(x));
  }
  return squeeze(piece, axis);
}

/// NumPy's basic indexing.
Value subscript(Value x, nb::handle key) {
  const nb::tuple items = nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  std::int64_t spare_axes = std::ssize(x.shape());
  for (const nb::handle item : items) spare_axes -= item.is_none() || item.is(nb::ellipsis()) ? 0 : 1;
  if (spare_axes < 0) throw ModelError("too many indices for " + describe(x));

  std::int64_t axis = 0;
  for (const nb::handle item : items) {
    if (item.is(nb::ellipsis())) {
      axis += std::exchange(spare_axes, 0);
    } else if (item.is_none()) {
      x = unsqueeze(x, axis++);
    } else if (nb::isinstance<nb::slice>(item)) {
      x = sliced(x, axis++, item);
    } else {
      x = picked(x, axis, item);
    }
  }
  return x;
}

using Binary = Value (*)(const Operand&, const Operand&);

void def_arithmetic(nb::class_<Value>& type, const char* name, const char* reflected, Binary function) {
  type.def(name, [=](const Value& x, const Operand& y) { return function(x, y); }, nb::is_operator());
  type.def(reflected, [=](const Value& y, const Operand& x) { return function(x, y); }, nb::is_operator());
}

void bind_value(nb::module_& module) {
  nb::class_<Value> type(module, "Value", "A tensor in a graph that is being built.");
  nb::class_<Operand>(module, "Operand").def(nb::init_implicit<Value>()).def(nb::init_implicit<double>());

  type.def_prop_ro("dtype", [](const Value& self) { return to_numpy_dtype(self.dtype()); })
      .def_prop_ro("shape", shape_of)
      .def_prop_ro("graph", &Value::graph)
      .def("__repr__", describe)
      .def("__getitem__", subscript, "key"_a.none())
      .def("__bool__", [](const Value&) -> bool { throw ModelError("a value is known only in a run; use ops.where"); })
      .def("__abs__", [](const Value& x) { return abs(x); })
      .def("__matmul__", matmul, nb::is_operator())
      .def(
          "__eq__", [](const Value& x, const Operand& y) { return equal(x, y); }, nb::is_operator())
      .def(
          "__ne__", [](const Value& x, const Operand& y) { return not_equal(x, y); }, nb::is_operator())
      .def(-nb::self)
      .def(~nb::self);
  def_arithmetic(type, "__add__", "__radd__", operator+);
  def_arithmetic(type, "__sub__", "__rsub__", operator-);
  def_arithmetic(type, "__mul__", "__rmul__", operator*);
  def_arithmetic(type, "__truediv__", "__rtruediv__", operator/);
  def_arithmetic(type, "__pow__", "__rpow__", pow);
  def_arithmetic(type, "__and__", "__rand__", operator&);
  def_arithmetic(type, "__or__", "__ror__", operator|);
  def_arithmetic(type, "__xor__", "__rxor__", operator^);
  def_arithmetic(type, "__lt__", "__gt__", less);
  def_arithmetic(type, "__le__", "__ge__", less_equal);
  // Otherwise NumPy would take a value for one element, and Python would iterate by subscripting without end.
  type.attr("__array_ufunc__") = nb::none();
  type.attr("__iter__") = nb::none();
}

Value weights(Graph& graph, nb::handle blocks, const std::vector<std::int64_t>& shape, const std::string& format,
              bool rounds_activations) {
  const PackedBlocks packed{PackedBlocks::format_named(format),
                            from_numpy(nb::module_::import_("numpy").attr("array")(blocks))};
  return graph.weights(packed, shape, rounds_activations);
}

Value constant(Graph& graph, nb::handle array, nb::handle dtype) {
  const nb::handle wanted = dtype.is_none() ? dtype : to_numpy_dtype(to_dtype(dtype));
  const nb::object elements = nb::module_::import_("numpy").attr("asarray")(array, wanted);
  to_dtype(elements.attr("dtype"));  // A type that Ferrule lacks is the model's fault, not an input's.
  return graph.constant(from_numpy(elements));
}

Value param(Graph& graph, const std::string& name, nb::handle shape_or_array, nb::handle dtype) {
  if (is_numpy(shape_or_array)) {
    const nb::object typed =
        dtype.is_none() ? nb::borrow(shape_or_array) : shape_or_array.attr("astype")(to_numpy_dtype(to_dtype(dtype)));
    to_dtype(typed.attr("dtype"));
    return graph.param(name, from_numpy(typed));
  }
  std::vector<Dim> shape;
  if (!nb::try_cast(shape_or_array, shape)) throw ModelError("a param takes a shape or a NumPy array");
  return graph.param(name, shape, dtype.is_none() ? DType::f32 : to_dtype(dtype));
}

Value one_value(const nb::object& result, const std::string& giver) {
  if (!nb::isinstance<Value>(result)) throw ModelError(giver + " must give one value");
  return nb::cast<Value>(result);
}

Value block(Graph& graph, const std::string& label, const std::string& kind, const nb::callable& build) {
  return graph.block(label, kind, [&] { return one_value(build(), label + ": a block"); });
}

Value kernel(Graph& graph, const std::vector<Dim>& shape, const nb::callable& body) {
  return graph.kernel(shape, [&](const std::vector<Value>& position) {
    return one_value(body(*nb::cast(position, nb::rv_policy::copy)), "a kernel's body");
  });
}

}  // namespace

DType to_dtype(nb::handle dtype) {
  std::optional<DType> found;
  if (nb::isinstance<nb::str>(dtype)) found = dtype_named(text_of(dtype));
  if (!found) found = from_numpy_dtype(dtype);
  if (!found) throw ModelError("Ferrule has no type " + text_of(nb::repr(dtype)));
  return *found;
}

void bind_graph(nb::module_& module) {
  bind_dim(module);
  bind_value(module);
  using Shape = std::vector<Dim>;
  nb::class_<Graph>(module, "Graph", "Builds a model. Mistakes raise `ModelError` at once.")
      .def(nb::init<const std::string&>(), "name"_a = "graph")
      .def(
          "input",
          [](Graph& self, const std::string& name, const Shape& shape, nb::handle dtype) {
            return self.input(name, shape, to_dtype(dtype));
          },
          "name"_a, "shape"_a, "dtype"_a = "f32", "A string in `shape` names a size that is known only in a run.")
      .def(
          "size_input",
          [](Graph& self, const std::string& name, const Shape& sizes) { return self.size_input(name, sizes); },
          "name"_a, "sizes"_a,
          "An i64 input on the host whose elements are these sizes, for those that no shape gives.")
      .def(
          "state",
          [](Graph& self, const std::string& name, const Shape& shape, nb::handle dtype) {
            return self.state(name, shape, to_dtype(dtype));
          },
          "name"_a, "shape"_a, "dtype"_a = "f32",
          "A tensor of fixed shape that lasts from run to run, and starts as zeros.")
      .def("param", param, "name"_a, "shape_or_array"_a, "dtype"_a = nb::none(),
           "A weight that `Model.set_param` can change: either a shape, or a NumPy array to start as.")
      .def("kernel", kernel, "shape"_a, "body"_a,
           "The tensor whose elements are `body(i, j, ...)`, which reads with `ops.element_at`.")
      .def(
          "sum_over",
          [](Graph& self, Dim count, const nb::callable& term) {
            return self.sum_over(count, [&](const Value& k) { return one_value(term(Value(k)), "a sum's term"); });
          },
          "count"_a, "term"_a, "Inside a kernel's body: the sum of `term(k)` for k from 0 to `count`.")
      .def("find", &Graph::find, "name"_a, "The input or param that was declared with this name.")
      .def("block", block, "label"_a, "kind"_a, "build"_a,
           "Groups the nodes that `build()` adds under a label, which starts their names in reports and errors.")
      .def("weights", weights, "blocks"_a, "shape"_a, "format"_a, nb::kw_only(), "rounds_activations"_a = false,
           "Copies GGUF blocks. A matrix [outputs, inputs] stays quantized in `gather` and in `x @ transpose`.")
      .def("add_special_case", &Graph::add_special_case, "special"_a,
           "A graph with more fixed sizes, which runs instead whenever the inputs have them.")
      .def("set_notes", &Graph::set_notes, "text"_a, "Text for the model's metadata.")
      .def("constant", constant, "array"_a, "dtype"_a = nb::none(), "Copies `numpy.asarray(array, dtype)`.")
      .def(
          "scalar", [](Graph& self, double value, nb::handle dtype) { return self.scalar(value, to_dtype(dtype)); },
          "value"_a, "dtype"_a = "f32")
      .def("size", &Graph::size, "dim"_a, "The size that `dim` has in a run, as an i64 scalar.")
      .def("arange", &Graph::arange, "length"_a, "0, 1, ... as i64.")
      .def("update", &Graph::update, "state"_a, "value"_a, "Gives `state` its value for the next run.")
      .def("output", &Graph::output, "name"_a, "value"_a);
  for (const char* name : {"Dim", "Value", "Graph"}) module.attr(name).attr("__module__") = "ferrule";
}

}  // namespace ferrule::python
