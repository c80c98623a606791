// Reflection crosses as JSON, which `ferrule._from_json` turns into dataclasses.
#include "ferrule/reflection.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace ferrule::python {
namespace {

template <class Function>
void def_query(nb::module_& module, const char* name, Function query) {
  module.def(name, [query](nb::handle model, const CompileOptions& options) {
    return without_gil([&, source = to_source(model)] { return to_json(query(source, options)); });
  });
}

}  // namespace

void bind_reflection(nb::module_& module) {
  def_query(module, "reflect_hir", reflect_hir);
  def_query(module, "reflect_mir", reflect_mir);
  def_query(module, "reflect_lir", reflect_lir);
  def_query(module, "probe_specialization", probe_specialization);
  def_query(module, "reflect_component",
            [](const Source& source, const CompileOptions& options) { return reflect_component(source, "", options); });
  module.def("run_passes", [](nb::handle model, const Names& passes, const CompileOptions& options) {
    return to_str(without_gil([&, source = to_source(model)] { return run_passes(source, passes, options); }));
  });
}

}  // namespace ferrule::python
