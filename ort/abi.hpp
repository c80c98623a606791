// The part of ONNX Runtime's stable C ABI that the plugin uses.
//
// ONNX Runtime's wheel has no headers, so a plugin that needed them would be missing from most builds. The process that
// loads the plugin hands it tables of functions, and all that must be known is where each lies. Where the real headers
// are at hand, `tests/ort_abi.cpp` checks every line here against them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Only pointers to these are used.
struct OrtApi;
struct OrtDataTransferImpl;
struct OrtEpApi;
struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtModelEditorApi;
struct OrtNode;
struct OrtNodeComputeContext;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

namespace ferrule::ort::abi {

using std::int64_t, std::size_t, std::uint32_t;

/// That of ONNX Runtime 1.24.
constexpr uint32_t version = 24;

// NOLINTBEGIN(performance-enum-size): C's enums are as wide as an int.
enum class ErrorCode : int { failure = 1, invalid_argument = 2, provider_failure = 11 };
enum class DeviceType : int { cpu = 0 };
enum class ValueKind : int { tensor = 1 };
/// Numbered as in ONNX.
enum class ElementType : int { string = 8 };
enum class AttributeType : int { integer = 1, integers, real, reals, text, texts, graph, tensor };
// NOLINTEND(performance-enum-size)

/// What the plugin gets when it is loaded.
struct Entry {
  const OrtApi* (*main_table)(uint32_t version);
};

// The plugin fills these in. ONNX Runtime does without a callback that is null.
template <size_t count>
using Unused = std::array<void (*)(), count>;

struct FusionOptions {
  uint32_t version = abi::version;
  bool drops_constant_initializers = false;
};

struct FusedNode {
  uint32_t version = abi::version;
  OrtStatus* (*create_state)(FusedNode*, OrtNodeComputeContext*, void** state) = nullptr;
  OrtStatus* (*run)(FusedNode*, void* state, OrtKernelContext*) = nullptr;
  void (*release_state)(FusedNode*, void* state) = nullptr;
};

struct Provider {
  uint32_t version = abi::version;
  const char* (*name)(const Provider*) = nullptr;
  OrtStatus* (*claim)(Provider*, const OrtGraph*, OrtEpGraphSupportInfo*) = nullptr;
  OrtStatus* (*compile)(Provider*, const OrtGraph** graphs, const OrtNode** fused, size_t count, FusedNode** compiled,
                        OrtNode** context_nodes) = nullptr;
  void (*release_nodes)(Provider*, FusedNode** compiled, size_t count) = nullptr;
  Unused<10> later{};
};

struct Factory {
  uint32_t version = abi::version;
  const char* (*name)(const Factory*) = nullptr;
  const char* (*vendor)(const Factory*) = nullptr;
  OrtStatus* (*offer_devices)(Factory*, const OrtHardwareDevice* const* devices, size_t device_count,
                              OrtEpDevice** offered, size_t room, size_t* count) = nullptr;
  OrtStatus* (*create_provider)(Factory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                                const OrtSessionOptions*, const OrtLogger*, Provider**) = nullptr;
  void (*release_provider)(Factory*, Provider*) = nullptr;
  uint32_t (*vendor_id)(const Factory*) = nullptr;
  const char* (*release_name)(const Factory*) = nullptr;
  Unused<3> between{};
  OrtStatus* (*create_transfer)(Factory*, OrtDataTransferImpl**) = nullptr;
  bool (*has_streams)(const Factory*) = nullptr;
  Unused<5> later{};
};

/// The tables of functions, set when the plugin is loaded.
template <class Table>
inline const Table* table = nullptr;
using MainTable = OrtApi;
using ProviderTable = OrtEpApi;
using EditorTable = OrtModelEditorApi;

template <class Table, size_t place, class Signature>
struct Function;

template <class Table, size_t place, class Result, class... Parameters>
struct Function<Table, place, Result(Parameters...)> {
  using Pointer = Result (*)(Parameters...);
  Result operator()(Parameters... arguments) const {
    return reinterpret_cast<const Pointer*>(table<Table>)[place](arguments...);
  }
};

#define FERRULE_ORT(which, place, name, ...) constexpr Function<which##Table, place, __VA_ARGS__> name;
#include "abi.def"
#undef FERRULE_ORT

}  // namespace ferrule::ort::abi
