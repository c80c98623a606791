// The parts of `ferrule._native`. The classes that users see wrap them, in Python.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "ferrule/interrupt.hpp"
#include "ferrule/model.hpp"

namespace ferrule::python {

namespace nb = nanobind;

void bind_custom_ops(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_model(nb::module_& module);
void bind_nn(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_reflection(nb::module_& module);
void bind_training(nb::module_& module);
void bind_transforms(nb::module_& module);
void bind_xla_call(nb::module_& module);

Source to_source(nb::handle source);

/// Ctrl-C still reaches long work.
template <class Function>
auto without_gil(Function function) {
  const InterruptScope signals([] {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  const nb::gil_scoped_release unlocked;
  return function();
}

/// Names come from model files, so they need not be valid UTF-8.
inline nb::str to_str(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

/// Takes the result of a call to Python's C API, which is null after an error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Python's `str(object)`, with what UTF-8 cannot hold escaped.
inline std::string text_of(nb::handle object) {
  const nb::bytes encoded = nb::borrow<nb::bytes>(nb::str(object).attr("encode")("utf-8", "backslashreplace"));
  return {encoded.c_str(), encoded.size()};
}

}  // namespace ferrule::python
