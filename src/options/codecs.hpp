// How each type of option is read, written and described. A new enum needs its names here, and a new record its fields.
#pragma once

#include <limits>

#include "base/block_format.hpp"
#include "base/check.hpp"
#include "base/lists.hpp"
#include "base/number.hpp"
#include "base/spelling.hpp"
#include "options/given.hpp"
#include "runtime/device.hpp"

namespace ferrule::options {

inline Names choices(Precision) { return {"f32", "f16", "bf16", "tf32"}; }
inline Names choices(OutputMode) { return {"auto", "llvm_ir", "native"}; }
inline Names choices(Direction) { return {"up", "down", "none"}; }
inline Names choices(FusionTarget) { return joined({"device"}, runtime::device_kind_names()); }
inline Names choices(BlockSpecialization) { return {"default", "fused_transformer_layer", "unfused_primitives"}; }
inline Names choices(Dispatch) { return {"prefer_native", "force_common", "force_native"}; }
inline Names choices(ScaledQuant::Layout) { return {"per_tensor", "per_row", "mx", "nvfp4"}; }
inline Names choices(Rng::Backend) { return {"philox", "ort", "zero"}; }
inline Names choices(PackedBlocks::Format) {
  Names names;
  for (const BlockFormat& format : gguf_formats()) names.push_back(format.name);
  return names;
}
inline Names choices(Policy::Preset) {
  return {"none", "always_f32", "always_f16", "auto_mixed", "auto_mixed_bf16", "auto_mixed_conservative"};
}

// A bare word stands for the first field.
void fields(Policy& policy, auto visit) {
  visit("preset", policy.preset);
  visit("compute", policy.compute);
  visit("reduction", policy.reduction);
  visit("elementwise", policy.elementwise);
  visit("movement", policy.movement);
  visit("ops", policy.ops);
  visit("nodes", policy.nodes);
}

void fields(ScaledQuant& quant, auto visit) {
  visit("format", quant.format);
  visit("layout", quant.layout);
  visit("lhs_format", quant.lhs_format);
  visit("rhs_format", quant.rhs_format);
}

void fields(Rng& rng, auto visit) {
  visit("backend", rng.backend);
  visit("seed", rng.seed);
}

void fields(FusionOptions& fusion, auto visit) {
  visit("skip_fusion", fusion.skip_fusion);
  visit("elementwise_regions", fusion.elementwise_regions);
  visit("region_prologue", fusion.region_prologue);
  visit("batch_regions", fusion.batch_regions);
  visit("batch_single_kernel", fusion.batch_single_kernel);
  visit("max_steps", fusion.max_steps);
  visit("max_inputs", fusion.max_inputs);
}

void fields(PackedBlocks& blocks, auto visit) {
  visit("format", blocks.format);
  visit("data", blocks.data);
}

template <class T>
concept Choice = requires(T value) { choices(value); };
template <class T>
concept Record = requires(T value) { fields(value, [](const char*, auto&) {}); };

template <class T>
Names field_names() {
  Names names;
  if constexpr (T record{}; Record<T>) fields(record, [&](const char* name, auto&) { names.emplace_back(name); });
  return names;
}

template <class T>
struct Codec;

template <>
struct Codec<bool> {
  static std::string name() { return "bool"; }
  static Json write(bool value) { return value; }
  static bool read(const Given& given) {
    if (!given.as_switch()) given.refuse("true or false");
    return *given.as_switch();
  }
};

template <std::integral T>
struct Codec<T> {
  static std::string name() { return "integer"; }
  static Json write(T value) { return value; }
  static T read(const Given& given) {
    return static_cast<T>(given.integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  }
};

template <>
struct Codec<std::string> {
  static std::string name() { return "string"; }
  static Json write(const std::string& value) { return value; }
  static std::string read(const Given& given) { return given.string(); }
};

template <>
struct Codec<Names> {
  static std::string name() { return "names"; }
  static Json write(const Names& value) { return value; }
  static Names read(const Given& given) { return given.names(); }
};

template <>
struct Codec<Device> {
  static std::string name() { return "string"; }
  static Json write(Device device) {
    return device.index == 0 ? runtime::name_of(device.kind) : runtime::numbered_name_of(device);
  }
  /// A kind, and for a GPU perhaps a colon and an index.
  static Device read(const Given& given) {
    const Names kinds = runtime::device_kind_names();
    const std::string name = lower_case(given.string());
    const std::size_t colon = name.find(':');
    const auto kind = std::find(kinds.begin() + 1, kinds.end(), name.substr(0, colon));
    if (colon == std::string::npos || kind == kinds.end()) return {static_cast<Device::Kind>(given.choice(kinds))};
    return {static_cast<Device::Kind>(kind - kinds.begin()),
            Codec<int>::read(Given::text(given.option(), name.substr(colon + 1)))};
  }
};

/// Only the types that a policy can store in.
template <>
struct Codec<DType> {
  static std::string name() { return "type"; }
  static Json write(DType dtype) { return name_of(dtype); }
  static DType read(const Given& given) {
    const Names types{"f32", "f16", "bf16"};
    return *dtype_named(types[given.choice(types)]);
  }
};

template <>
struct Codec<Passes> {
  static std::string name() { return "bool or names"; }
  static Json write(const Passes& passes) {
    return passes.names.empty() || passes.names == Names{"all"} ? Json(!passes.names.empty()) : Json(passes.names);
  }
  static Passes read(const Given& given) {
    if (const auto is_on = given.as_switch()) return {*is_on ? Names{"all"} : Names{}};
    return {given.names()};
  }
};

template <>
struct Codec<Tensor> {
  static std::string name() { return "array"; }
  static Tensor read(const Given& given) { return given.tensor(); }
  static Json write(const Tensor& tensor, std::size_t axis = 0, Int position = 0) {
    if (axis == tensor.shape().size()) {
      const Number value = element(tensor, position);
      return is_float(tensor.dtype()) ? Json(value.real) : Json(value.integer);
    }
    Json list = Json::array();
    for (Int i = 0, size = tensor.shape()[axis]; i < size; ++i)
      list.push_back(write(tensor, axis + 1, position * size + i));
    return list;
  }
};

template <class T>
struct Codec<std::optional<T>> {
  static Json write(const std::optional<T>& value) { return value ? Codec<T>::write(*value) : Json(); }
  static std::optional<T> read(const Given& given) {
    return given.is_empty() ? std::nullopt : std::optional(Codec<T>::read(given));
  }
};

template <class T>
struct Codec<std::map<std::string, T>> {
  static std::string name() { return "name to " + Codec<T>::name(); }
  static Json write(const std::map<std::string, T>& entries) {
    Json object = Json::object();
    for (const auto& [key, value] : entries) object[key] = Codec<T>::write(value);
    return object;
  }
  static std::map<std::string, T> read(const Given& given) {
    std::map<std::string, T> entries;
    for (const auto& [key, value] : given.members()) entries[key] = Codec<T>::read(value);
    return entries;
  }
};

template <Choice T>
struct Codec<T> {
  static std::string name() { return fmt::to_string(fmt::join(choices(T{}), "|")); }
  static Json write(T value) { return choices(value).at(static_cast<std::size_t>(value)); }
  static T read(const Given& given) { return static_cast<T>(given.choice(choices(T{}))); }
};

template <Record T>
struct Codec<T> {
  static std::string name() { return fmt::format("{{{}}}", fmt::join(field_names<T>(), ", ")); }
  static Json write(T record) {
    Json object;
    fields(record, [&]<class Field>(const char* name, Field& field) { object[name] = Codec<Field>::write(field); });
    return object;
  }
  static T read(const Given& given) {
    const Names known = field_names<T>();
    T record{};
    for (const auto& member : given.members(known.front())) {
      if (std::ranges::count(known, member.first) == 0) {
        fail<OptionError>("option '{}' has no field '{}'. {}", given.option(), member.first,
                          suggestion(member.first, known, "fields"));
      }
      fields(record, [&]<class Field>(const char* name, Field& field) {
        if (member.first == name) field = Codec<Field>::read(member.second);
      });
    }
    return record;
  }
};

}  // namespace ferrule::options
