#include "graph/sizes.hpp"

#include <algorithm>

namespace ferrule::ir {

std::vector<Port> ports_of(const Values& inputs) {
  std::vector<Port> ports;
  for (const Value input : inputs) ports.push_back({name_of(input), input->type});
  return ports;
}

Sizes::Sizes(std::span<const Port> ports, std::span<const Tensor> tensors, std::span<const Requirement> requirements) {
  if (tensors.size() != ports.size())
    fail<InputError>("the model takes {} inputs, not {}", ports.size(), tensors.size());
  for (std::size_t i = 0; i < ports.size(); ++i) {
    const auto& [name, type] = ports[i];
    if (tensors[i].dtype() != type.dtype || tensors[i].shape().size() != type.shape.size()) {
      fail<InputError>("input '{}' must be {}, not {}{}", name, to_string(type), name_of(tensors[i].dtype()),
                       tensors[i].shape());
    }
    learn(type.shape, tensors[i]);
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    const auto& [name, type] = ports[i];
    for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
      if (of(type.shape[axis]) == tensors[i].shape()[axis]) continue;
      fail<InputError>("input '{}' must be {}, not {}{}{}", name, to_string(type), name_of(type.dtype),
                       tensors[i].shape(), describe(type.shape[axis]));
    }
  }
  check(requirements);
}

void Sizes::learn(const Shape& shape, const Tensor& tensor) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const sym::Atom* atom = shape[axis].atom();
    if (atom && atom->is_leaf() && !knows(shape[axis])) values_.emplace_back(atom, tensor.shape()[axis]);
  }
}

bool Sizes::knows(Expr e) const {
  return std::ranges::all_of(e.leaves(), [&](const sym::Atom* leaf) {
    return std::ranges::any_of(values_, [&](const auto& entry) { return entry.first == leaf; });
  });
}

void Sizes::check(std::span<const Requirement> requirements) const {
  for (const auto& [nonnegative, message, source] : requirements) {
    if (!knows(nonnegative) || of(nonnegative) >= 0) continue;
    fail<InputError>("{}{}{}{}", source, source.empty() ? "" : ": ", message, describe(nonnegative));
  }
}

Int Sizes::of(const sym::Atom& symbol) const {
  const auto found = std::ranges::find(values_, &symbol, [](const auto& entry) { return &*entry.first; });
  ensure(found != values_.end(), "a symbol has no value");
  return found->second;
}

Int Sizes::of(Expr e) const {
  return sym::evaluate(e, [this](const sym::Atom& symbol) { return of(symbol); });
}

Ints Sizes::of(const Shape& shape) const {
  Ints sizes;
  for (const Expr& extent : shape) sizes.push_back(of(extent));
  return sizes;
}

std::string Sizes::describe(Expr e) const {
  std::vector<std::string> parts;
  for (const sym::Atom* symbol : e.leaves()) parts.push_back(fmt::format("{} is {}", symbol->name, of(*symbol)));
  return parts.empty() ? "" : fmt::format(", where {}", fmt::join(parts, " and "));
}

}  // namespace ferrule::ir
