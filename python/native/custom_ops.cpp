// Ops that are defined in Python. The functions themselves stay there, so the library holds no Python object at exit.
#include "ferrule/custom_op.hpp"
#include "ferrule/error.hpp"
#include "graph.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

struct ToPython {
  nb::object operator()(const Tensor& tensor) const { return to_numpy(tensor); }
  nb::object operator()(const std::string& text) const { return to_str(text); }
  template <class T>
  nb::object operator()(const std::vector<T>& items) const {
    nb::list list;
    for (const T& item : items) list.append((*this)(item));
    return std::move(list);
  }
  nb::object operator()(const auto& number) const { return nb::cast(number); }
};

std::vector<Value> call_python(const std::string& name, const OpCall& call) {
  const nb::gil_scoped_acquire locked;
  nb::dict attributes;
  for (const auto& [key, value] : call.attributes) attributes[to_str(key)] = std::visit(ToPython{}, value);
  try {
    const nb::object build = nb::module_::import_("ferrule._custom_ops").attr("build");
    return nb::cast<std::vector<Value>>(build(name, Graph(call.graph), std::vector(call.inputs), attributes));
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("ferrule._errors").attr("ModelError"))) throw;
    throw ModelError(text_of(error.value()));
  }
}

}  // namespace

void bind_custom_ops(nb::module_& module) {
  module.def("register_op", [](const std::string& name) {
    register_op(name, [name](const OpCall& call) { return call_python(name, call); });
  });
  module.def("unregister_op", unregister_op);
}

}  // namespace ferrule::python
