// The tensors that a trainer's programs share. They stay at one address on the device, so no step copies any.
#pragma once

#include <map>

#include "graph/graph.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::train {

using runtime::copy_elements, runtime::on_host;

class Store {
 public:
  explicit Store(Device where) : device(where) {}

  /// One flat tensor of zeros, which an elementwise update or a sum between processes takes whole. Each port, all of
  /// one type, is a part of it, under the key "kind/name".
  Tensor add_slab(std::string_view kind, std::span<const ir::Port> ports);
  const Tensor& at(std::string_view kind, std::string_view name) const { return parts.at(key(kind, name)); }
  static std::string key(std::string_view kind, std::string_view name) { return fmt::format("{}/{}", kind, name); }

  static void zero(const Tensor& tensor);

  const Device device;
  std::map<std::string, Tensor> parts;
};

/// Copies of some of a store's tensors, beside them on the device, which undo a micro-batch.
class Snapshot {
 public:
  void take(const Store& store, const std::vector<Tensor>& tensors, void* stream);
  void restore(void* stream) const;

 private:
  std::vector<Tensor> originals_;
  std::map<const void*, Tensor> copies_;
};

}  // namespace ferrule::train
