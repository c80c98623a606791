#include "numpy.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <array>
#include <string>

#include "ferrule/error.hpp"

namespace ferrule::python {
namespace {

struct NumpyType {
  DType dtype;
  const char* name;
  PyArray_Descr* descriptor = nullptr;  ///< Set on import, and never released.
};

std::array<NumpyType, 23> numpy_types{{
    {DType::f32, "float32"},
    {DType::i64, "int64"},
    {DType::boolean, "bool"},
    {DType::i8, "int8"},
    {DType::i16, "int16"},
    {DType::i32, "int32"},
    {DType::u8, "uint8"},
    {DType::u16, "uint16"},
    {DType::u32, "uint32"},
    {DType::u64, "uint64"},
    {DType::f16, "float16"},
    {DType::f64, "float64"},
    {DType::bf16, "bfloat16"},
    {DType::f8e4m3, "float8_e4m3fn"},
    {DType::f8e4m3fnuz, "float8_e4m3fnuz"},
    {DType::f8e5m2, "float8_e5m2"},
    {DType::f8e5m2fnuz, "float8_e5m2fnuz"},
    {DType::f8e8m0, "float8_e8m0fnu"},
    {DType::f4e2m1, "float4_e2m1fn"},
    {DType::i4, "int4"},
    {DType::u4, "uint4"},
    {DType::i2, "int2"},
    {DType::u2, "uint2"},
}};

nb::object descriptor_for(nb::handle dtype) {
  PyArray_Descr* descriptor = nullptr;
  if (PyArray_DescrConverter(dtype.ptr(), &descriptor) != NPY_SUCCEED) throw nb::python_error();
  return nb::steal(reinterpret_cast<PyObject*>(descriptor));
}

std::optional<DType> dtype_of(PyArray_Descr* descriptor) {
  const auto* found = std::ranges::find(numpy_types, descriptor, &NumpyType::descriptor);
  if (found == numpy_types.end()) {
    found = std::ranges::find_if(
        numpy_types, [&](const NumpyType& type) { return PyArray_EquivTypes(type.descriptor, descriptor) != 0; });
  }
  return found == numpy_types.end() ? std::nullopt : std::optional(found->dtype);
}

/// Keeps `object` alive for a tensor, which may be dropped while the GIL is released.
std::shared_ptr<const void> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

}  // namespace

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
  nb::module_::import_("ml_dtypes");  // Teaches NumPy the names of its types.
  for (NumpyType& type : numpy_types) {
    type.descriptor = reinterpret_cast<PyArray_Descr*>(descriptor_for(nb::str(type.name)).release().ptr());
  }
}

nb::handle to_numpy_dtype(DType dtype) {
  return reinterpret_cast<PyObject*>(std::ranges::find(numpy_types, dtype, &NumpyType::dtype)->descriptor);
}

std::optional<DType> from_numpy_dtype(nb::handle dtype) {
  try {
    return dtype_of(reinterpret_cast<PyArray_Descr*>(descriptor_for(dtype).ptr()));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return std::nullopt;
  }
}

bool is_numpy(nb::handle object) { return PyArray_Check(object.ptr()) || PyArray_IsScalar(object.ptr(), Generic); }

Tensor from_numpy(nb::handle array) {
  const bool is_ready =
      PyArray_Check(array.ptr()) && PyArray_ISCARRAY_RO(reinterpret_cast<PyArrayObject*>(array.ptr()));
  nb::object owner =
      is_ready ? nb::borrow(array) : checked(PyArray_FROM_OF(array.ptr(), NPY_ARRAY_IN_ARRAY | NPY_ARRAY_NOTSWAPPED));
  auto* dense = reinterpret_cast<PyArrayObject*>(owner.ptr());
  const std::optional<DType> dtype = dtype_of(PyArray_DESCR(dense));
  if (!dtype) throw InputError("Ferrule has no type for NumPy's " + text_of(owner.attr("dtype")));
  return {*dtype,
          {PyArray_DIMS(dense), PyArray_DIMS(dense) + PyArray_NDIM(dense)},
          PyArray_DATA(dense),
          share(std::move(owner))};
}

nb::object to_numpy(Tensor tensor, std::span<const std::int64_t> strides) {
  std::vector<npy_intp> byte_strides(strides.begin(), strides.end());
  for (npy_intp& stride : byte_strides) stride *= static_cast<npy_intp>(size_of(tensor.dtype()));
  auto* descriptor = reinterpret_cast<PyArray_Descr*>(to_numpy_dtype(tensor.dtype()).inc_ref().ptr());
  nb::object array = checked(
      PyArray_NewFromDescr(&PyArray_Type, descriptor, static_cast<int>(tensor.shape().size()), tensor.shape().data(),
                           strides.empty() ? nullptr : byte_strides.data(), tensor.data(), NPY_ARRAY_CARRAY, nullptr));
  if (tensor.data() == nullptr) return array;  // NumPy made an empty array of its own.
  nb::capsule owner(new Tensor(std::move(tensor)), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace ferrule::python
