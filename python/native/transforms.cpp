// grad, jvp and vmap.
#include "ferrule/transforms.hpp"

#include <nanobind/stl/map.h>

#include "graph.hpp"

namespace ferrule::python {

void bind_transforms(nb::module_& module) {
  module.def("grad", [](nb::handle model, const Names& wrt, const Names& of, bool takes_cotangents, bool keeps_outputs,
                        const CompileOptions& options) {
    return grad(to_source(model), {wrt, of, takes_cotangents, keeps_outputs}, options);
  });
  module.def("jvp", [](nb::handle model, const Names& wrt, const CompileOptions& options) {
    return jvp(to_source(model), wrt, options);
  });
  module.def(
      "vmap",
      [](nb::handle model, const std::map<std::string, std::int64_t>& axes, const std::optional<Dim>& size,
         const CompileOptions& options) { return vmap(to_source(model), axes, size, options); },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace ferrule::python
