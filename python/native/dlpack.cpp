#include "dlpack.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <string>

#include "ferrule/error.hpp"
#include "numpy.hpp"
#include "strided.hpp"

namespace ferrule::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct DlpackType {
  DType dtype;
  Code code;

  nb::dlpack::dtype description() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
  }
};

// DLPack packs the types narrower than a byte, and Ferrule does not, so they are missing here.
constexpr std::array<DlpackType, 18> dlpack_types{{
    {DType::boolean, Code::Bool},
    {DType::i8, Code::Int},
    {DType::i16, Code::Int},
    {DType::i32, Code::Int},
    {DType::i64, Code::Int},
    {DType::u8, Code::UInt},
    {DType::u16, Code::UInt},
    {DType::u32, Code::UInt},
    {DType::u64, Code::UInt},
    {DType::f16, Code::Float},
    {DType::bf16, Code::Bfloat},
    {DType::f32, Code::Float},
    {DType::f64, Code::Float},
    {DType::f8e4m3, Code::Float8_E4M3FN},
    {DType::f8e4m3fnuz, Code::Float8_E4M3FNUZ},
    {DType::f8e5m2, Code::Float8_E5M2},
    {DType::f8e5m2fnuz, Code::Float8_E5M2FNUZ},
    {DType::f8e8m0, Code::Float8_E8M0FNU},
}};

using Imported = nb::ndarray<nb::ro>;
using Elements = nb::dlpack::dltensor;

// DLPack's `DLManagedTensorVersioned` and `DLPackExchangeAPI`, which nanobind lacks.
struct ManagedTensor {
  std::array<std::uint32_t, 2> version;
  void* manager;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  Elements elements;
};
struct ExchangeApi {
  std::array<std::uint32_t, 2> version;
  const void* earlier;
  const void* allocate;
  int (*export_tensor)(PyObject* array, ManagedTensor** result);
  const void* import_tensor;
  const void* view_tensor;
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** result);
};
// CUDA also calls it 0.
constexpr std::uintptr_t default_stream = 1;

DType dtype_of(const Elements& array) {
  const auto* found = std::ranges::find(dlpack_types, array.dtype, &DlpackType::description);
  if (found != dlpack_types.end()) return found->dtype;
  throw InputError("Ferrule has no type for DLPack's type code " + std::to_string(array.dtype.code) + " with " +
                   std::to_string(array.dtype.bits) + " bits");
}

Device device_of(const Elements& array) {
  switch (array.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return {Device::Kind::cuda, array.device.device_id};
    default: throw InputError("it is on neither the CPU nor a CUDA device");
  }
}

/// Importing takes a microsecond, so it is done once. The GIL guards that, and the reference is never given back.
nb::handle python_helper(nb::handle& kept, const char* name) {
  if (!kept) kept = nb::object(nb::module_::import_("ferrule._dlpack").attr(name)).release();
  return kept;
}

const DlpackType& dlpack_type_of(const Tensor& tensor) {
  const auto* type = std::ranges::find(dlpack_types, tensor.dtype(), &DlpackType::dtype);
  if (type != dlpack_types.end()) return *type;
  throw InputError("DLPack cannot carry an output of type " + std::string(name_of(tensor.dtype())) +
                   "; give the model NumPy inputs instead");
}

/// What a `CudaArray` holds. It makes no Python object until one is asked for.
struct DeviceTensor {
  Tensor tensor;
};

nb::object exporter_of(const DeviceTensor& held) {
  const Tensor& tensor = held.tensor;
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return nb::ndarray<nb::array_api>(tensor.data(), shape.size(), shape.data(), nb::find(held), nullptr,
                                    dlpack_type_of(tensor).description(), nb::device::cuda::value,
                                    tensor.device().index)
      .cast();
}

/// Axis `i` of the result is the tensor's `axes[i]`.
nb::object capsule_of(const DeviceTensor& held, const std::vector<std::size_t>& axes) {
  const Tensor& tensor = held.tensor;
  std::vector<std::size_t> shape;
  std::vector<std::int64_t> strides;
  for (const std::size_t axis : axes) {
    shape.push_back(tensor.shape().at(axis));
    strides.push_back(std::reduce(tensor.shape().begin() + static_cast<std::ptrdiff_t>(axis) + 1, tensor.shape().end(),
                                  std::int64_t{1}, [](std::int64_t a, std::int64_t b) { return a * b; }));
  }
  return nb::ndarray<>(tensor.data(), shape.size(), shape.data(), nb::find(held), strides.data(),
                       dlpack_type_of(tensor).description(), nb::device::cuda::value, tensor.device().index)
      .cast();
}

Tensor tensor_of(const Elements& array, std::shared_ptr<const void> owner, Stream stream) {
  Tensor tensor(dtype_of(array), {array.shape, array.shape + array.ndim},
                static_cast<std::byte*>(array.data) + array.byte_offset, std::move(owner), device_of(array));
  const std::span<const std::int64_t> strides(array.strides, array.ndim);
  // At any address: weights that PyTorch maps from a safetensors file are often misaligned, and come with every call.
  if (is_dense(tensor, strides)) return tensor;
  if (tensor.device().kind == Device::Kind::cpu) return from_numpy(to_numpy(std::move(tensor), strides));
  const nb::gil_scoped_release unlocked;
  return dense_copy(tensor, strides, {.stream = handle_of(stream)});
}

/// Through the C functions that a framework may offer, which take a tenth as long as its Python methods. Nothing for
/// what `ferrule._dlpack` has to see to: a lazy tensor, another stream, or an error.
std::optional<Tensor> exchanged(nb::handle array, Stream& stream) {
  static const nb::handle api_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  static const nb::handle is_negated_name = PyUnicode_InternFromString("is_neg");
  const nb::object capsule = nb::getattr(array.type(), api_name, nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return std::nullopt;
  const auto& api = *static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  const nb::object is_negated = nb::getattr(array, is_negated_name, nb::none());
  if (api.version[0] != 1 || (!is_negated.is_none() && nb::bool_(is_negated()))) return std::nullopt;
  ManagedTensor* exported = nullptr;
  if (api.export_tensor(array.ptr(), &exported) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::shared_ptr<ManagedTensor> owner(exported, exported->release);
  const Elements& elements = exported->elements;
  if (!elements.data) return std::nullopt;
  if (elements.device.device_type == nb::device::cuda::value) {
    void* current = nullptr;
    if (api.current_stream(elements.device.device_type, elements.device.device_id, &current) != 0)
      throw nb::python_error();
    const std::uintptr_t own = current ? std::bit_cast<std::uintptr_t>(current) : default_stream;
    if (stream.value_or(own) != own) return std::nullopt;
    stream = own;
  }
  return tensor_of(elements, owner, stream);
}

}  // namespace

Tensor from_dlpack(nb::handle name, nb::handle array, Stream& stream) {
  if (std::optional<Tensor> tensor = exchanged(array, stream)) return std::move(*tensor);
  static nb::handle export_array;
  const nb::object exported = python_helper(export_array, "export")(name, array, stream);
  stream = nb::cast<Stream>(exported[1]);
  const auto imported = std::make_shared<Imported>();
  if (!nb::try_cast(exported[0], *imported)) throw InputError("its __dlpack__ method gave no DLPack capsule");
  return tensor_of({.data = const_cast<void*>(imported->data()),
                    .device = {imported->device_type(), imported->device_id()},
                    .ndim = static_cast<std::int32_t>(imported->ndim()),
                    .dtype = imported->dtype(),
                    .shape = const_cast<std::int64_t*>(imported->shape_ptr()),
                    .strides = const_cast<std::int64_t*>(imported->stride_ptr())},
                   imported, stream);
}

nb::object to_cuda_array(Tensor tensor, Stream stream) {
  static nb::handle array_class;
  dlpack_type_of(tensor);
  return python_helper(array_class, "CudaArray")(DeviceTensor{std::move(tensor)}, stream);
}

void bind_device_tensor(nb::module_& module) {
  nb::class_<DeviceTensor>(module, "DeviceTensor")
      .def("exporter", exporter_of)
      .def("capsule", capsule_of)
      .def("gpu", [](const DeviceTensor& held) { return held.tensor.device().index; })
      .def("dtype", [](const DeviceTensor& held) { return to_numpy_dtype(held.tensor.dtype()); })
      .def("shape", [](const DeviceTensor& held) {
        return std::vector<std::int64_t>(held.tensor.shape().begin(), held.tensor.shape().end());
      });
}

}  // namespace ferrule::python
