// Compiles only if `ort/abi.hpp` agrees with ONNX Runtime's own headers.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../ort/abi.hpp"

namespace ferrule::ort::abi {
namespace {

/// One of our types in ONNX Runtime's names, and any function type without its `noexcept`.
template <class T>
struct Translated : std::type_identity<T> {};
template <class T>
using Theirs = Translated<T>::type;
template <class T>
struct Translated<T*> : std::type_identity<Theirs<T>*> {};
template <class T>
struct Translated<const T> : std::type_identity<const Theirs<T>> {};
template <class Result, class... Parameters, bool is_noexcept>
struct Translated<Result(Parameters...) noexcept(is_noexcept)>
    : std::type_identity<Theirs<Result>(Theirs<Parameters>...)> {};

#define SAME_TYPE(ours, theirs)                            \
  template <>                                              \
  struct Translated<ours> : std::type_identity<theirs> {}; \
  static_assert(sizeof(ours) == sizeof(theirs));
SAME_TYPE(ErrorCode, OrtErrorCode)
SAME_TYPE(DeviceType, OrtHardwareDeviceType)
SAME_TYPE(ValueKind, ONNXType)
SAME_TYPE(ElementType, ONNXTensorElementDataType)
SAME_TYPE(AttributeType, OrtOpAttrType)

// The headers of a later release may have more members, which ONNX Runtime does not read at our version.
#define SAME_START(ours, theirs)                           \
  template <>                                              \
  struct Translated<ours> : std::type_identity<theirs> {}; \
  static_assert(ORT_API_VERSION == version ? sizeof(ours) == sizeof(theirs) : sizeof(ours) <= sizeof(theirs));
SAME_START(FusionOptions, OrtNodeFusionOptions)
SAME_START(FusedNode, OrtNodeComputeInfo)
SAME_START(Provider, OrtEp)
SAME_START(Factory, OrtEpFactory)
template <>
struct Translated<Entry> : std::type_identity<OrtApiBase> {};

#define FERRULE_ORT(which, place, name, ...)                              \
  static_assert(offsetof(which##Table, name) == (place) * sizeof(void*)); \
  static_assert(std::is_same_v<Theirs<decltype(which##Table::name)>, Theirs<__VA_ARGS__>*>);
#include "../ort/abi.def"

#define SAME_MEMBER(type, ours, theirs)                                  \
  static_assert(offsetof(type, ours) == offsetof(Theirs<type>, theirs)); \
  static_assert(std::is_same_v<Theirs<decltype(type::ours)>, Theirs<decltype(Theirs<type>::theirs)>>);
SAME_MEMBER(Entry, main_table, GetApi)
SAME_MEMBER(FusionOptions, version, ort_version_supported)
SAME_MEMBER(FusionOptions, drops_constant_initializers, drop_constant_initializers)
SAME_MEMBER(FusedNode, version, ort_version_supported)
SAME_MEMBER(FusedNode, create_state, CreateState)
SAME_MEMBER(FusedNode, run, Compute)
SAME_MEMBER(FusedNode, release_state, ReleaseState)
SAME_MEMBER(Provider, version, ort_version_supported)
SAME_MEMBER(Provider, name, GetName)
SAME_MEMBER(Provider, claim, GetCapability)
SAME_MEMBER(Provider, compile, Compile)
SAME_MEMBER(Provider, release_nodes, ReleaseNodeComputeInfos)
SAME_MEMBER(Factory, version, ort_version_supported)
SAME_MEMBER(Factory, name, GetName)
SAME_MEMBER(Factory, vendor, GetVendor)
SAME_MEMBER(Factory, offer_devices, GetSupportedDevices)
SAME_MEMBER(Factory, create_provider, CreateEp)
SAME_MEMBER(Factory, release_provider, ReleaseEp)
SAME_MEMBER(Factory, vendor_id, GetVendorId)
SAME_MEMBER(Factory, release_name, GetVersion)
SAME_MEMBER(Factory, create_transfer, CreateDataTransfer)
SAME_MEMBER(Factory, has_streams, IsStreamAware)

template <class Enum>
constexpr bool same_number(Enum ours, Theirs<Enum> theirs) {
  return static_cast<int>(ours) == static_cast<int>(theirs);
}
static_assert(same_number(ErrorCode::failure, ORT_FAIL));
static_assert(same_number(ErrorCode::invalid_argument, ORT_INVALID_ARGUMENT));
static_assert(same_number(ErrorCode::provider_failure, ORT_EP_FAIL));
static_assert(same_number(DeviceType::cpu, OrtHardwareDeviceType_CPU));
static_assert(same_number(ValueKind::tensor, ONNX_TYPE_TENSOR));
static_assert(same_number(ElementType::string, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING));
static_assert(same_number(AttributeType::integer, ORT_OP_ATTR_INT));
static_assert(same_number(AttributeType::integers, ORT_OP_ATTR_INTS));
static_assert(same_number(AttributeType::real, ORT_OP_ATTR_FLOAT));
static_assert(same_number(AttributeType::reals, ORT_OP_ATTR_FLOATS));
static_assert(same_number(AttributeType::text, ORT_OP_ATTR_STRING));
static_assert(same_number(AttributeType::texts, ORT_OP_ATTR_STRINGS));
static_assert(same_number(AttributeType::graph, ORT_OP_ATTR_GRAPH));
static_assert(same_number(AttributeType::tensor, ORT_OP_ATTR_TENSOR));
static_assert(ORT_API_VERSION >= version);

}  // namespace
}  // namespace ferrule::ort::abi
