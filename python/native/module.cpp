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
  } catch (const ArtifactError& error) {
    set_error("ArtifactError", error);
  } catch (const TrainingError& error) {
    set_error("TrainingError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  } catch (const std::bad_alloc&) {
    set_error("DeviceError", DeviceError("out of memory"));
  }
}

// Weights are too large to cross as JSON.
CompileOptions with_arrays(CompileOptions options, const nb::dict& arrays) {
  ParamBindings bindings;
  for (const auto& [name, array] : arrays) bindings[text_of(name)] = from_numpy(array);
  return options.param_bindings(bindings);
}

/// Gives their data to the `quant_param_bindings` whose formats are set already.
CompileOptions with_blocks(CompileOptions options, const nb::dict& arrays) {
  QuantParamBindings bindings = options.quant_param_bindings();
  for (const auto& [name, array] : arrays) bindings[text_of(name)].data = from_numpy(array);
  return options.quant_param_bindings(bindings);
}

// Immutable, so that a compile may read them without the GIL.
void bind_options(nb::module_& module) {
  nb::class_<CompileOptions>(module, "Options")
      .def(nb::init<>())
      .def("with_env", [](const CompileOptions& self) { return CompileOptions(CompileOptions(self).apply_env()); })
      .def("with_json", [](const CompileOptions& self,
                           std::string_view json) { return CompileOptions(CompileOptions(self).apply_json(json)); })
      .def("with_text", [](const CompileOptions& self, std::string_view name,
                           std::string_view text) { return CompileOptions(CompileOptions(self).set(name, text)); })
      .def("with_arrays", with_arrays)
      .def("with_blocks", with_blocks)
      .def("to_json", [](const CompileOptions& self) { return self.to_json(); })
      .def("to_json", [](const CompileOptions& self, std::string_view name) { return self.to_json(name); });
  module.def("option_names", [] {
    nb::list names;
    for (const OptionInfo& option : CompileOptions::table()) names.append(option.name);
    return names;
  });
  module.def("option_flags", [] {
    nb::list flags;
    for (const OptionInfo& option : CompileOptions::table()) {
      flags.append(nb::make_tuple(option.name, option.is_switch));
      for (const std::string& alias : option.aliases) flags.append(nb::make_tuple(alias, option.is_switch));
    }
    return flags;
  });
  module.def("numpy_dtype", [](std::string_view name) { return to_numpy_dtype(dtype_named(name).value()); });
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
  nanobind::module_ nn = module.def_submodule("nn");
  bind_nn(nn);
  bind_model(module);
  bind_reflection(module);
  bind_llm(module);
  bind_transforms(module);
  bind_training(module);
  bind_custom_ops(module);
  bind_xla_call(module);
}
