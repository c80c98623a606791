// The module itself, with its errors and options.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "ferrule/error.hpp"
#include "ferrule/options.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

void set_error(const char* type, const Error& error) {
  PyErr_SetObject(nb::module_::import_("ferrule._errors").attr(type).ptr(), to_str(error.what()).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ModelError& error) {
    set_error("ModelError", error);
  } catch (const OptionError& error) {
    set_error("OptionError", error);
  } catch (const InputError& error) {
    set_error("InputError", error);
  } catch (const DeviceError& error) {
    set_error("DeviceError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

// Immutable, so that a compile may read them without the GIL.
void bind_options(nb::module_& module) {
  nb::class_<CompileOptions>(module, "Options")
      .def(nb::init<>())
      .def("with_env", [](const CompileOptions& self) { return CompileOptions(CompileOptions(self).apply_env()); })
      .def("with_json", [](const CompileOptions& self,
                           std::string_view json) { return CompileOptions(CompileOptions(self).apply_json(json)); })
      .def("to_json", &CompileOptions::to_json);
}

}  // namespace
}  // namespace ferrule::python

NB_MODULE(_native, module) {
  using namespace ferrule::python;
  // Models that are still alive when Python exits are not leaks.
  nb::set_leak_warnings(false);
  import_numpy();
  nb::register_exception_translator(translate_error);
  bind_options(module);
  bind_graph(module);
  nanobind::module_ ops = module.def_submodule("ops");
  bind_ops(ops);
  bind_model(module);
  bind_custom_ops(module);
}
