#include "sym/sizes.hpp"

#include <algorithm>

namespace ferrule::sym {
namespace {

// As for an axis of a tensor.
constexpr Int max_size = Int{1} << 48;

const Atom* symbol_in(const std::pair<Ref<Atom>, Int>& entry) { return entry.first; }

}  // namespace

std::string to_string(const Type& type) {
  return fmt::format("{}[{}]", name_of(type.dtype), fmt::join(type.shape, ", "));
}

std::optional<Ints> fixed_sizes(std::span<const Expr> shape) {
  Ints sizes;
  for (const Expr& extent : shape) {
    const auto size = extent.constant();
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

Sizes::Sizes(std::span<const Port> ports, std::span<const Tensor> tensors, std::span<const Requirement> requirements) {
  if (tensors.size() != ports.size())
    fail<InputError>("the model takes {} inputs, not {}", ports.size(), tensors.size());
  for (std::size_t i = 0; i < ports.size(); ++i) learn(ports[i], tensors[i]);
  for (std::size_t i = 0; i < ports.size(); ++i) check(ports[i], tensors[i]);
  check(requirements);
}

void Sizes::learn(const Port& port, const Tensor& tensor) {
  const bool lacks_sizes = !port.sizes.empty() && tensor.size() != std::ssize(port.sizes);
  if (tensor.dtype() != port.type.dtype || tensor.shape().size() != port.type.shape.size() || lacks_sizes) {
    fail<InputError>("input '{}' must be {}, not {}{}", port.name, to_string(port.type), name_of(tensor.dtype()),
                     tensor.shape());
  }
  learn(port.type.shape, tensor.shape());
  if (port.sizes.empty()) return;
  if (tensor.device() != Device()) fail<InputError>("input '{}' holds sizes, so it must be on the host", port.name);
  for (const Int size : tensor.values<Int>()) {
    if (size < 0 || size > max_size) fail<InputError>("input '{}' holds sizes, and {} is none", port.name, size);
  }
  learn(port.sizes, tensor.values<Int>());
}

void Sizes::check(const Port& port, const Tensor& tensor) const {
  for (std::size_t axis = 0; const Expr& extent : port.type.shape) {
    if (of(extent) == tensor.shape()[axis++]) continue;
    fail<InputError>("input '{}' must be {}, not {}{}{}", port.name, to_string(port.type), name_of(tensor.dtype()),
                     tensor.shape(), describe(extent));
  }
  for (std::size_t i = 0; const Expr& size : port.sizes) {
    if (of(size) == tensor.values<Int>()[i++]) continue;
    fail<InputError>("input '{}' must hold {}, not {}{}", port.name, port.sizes, tensor.values<Int>(), describe(size));
  }
}

void Sizes::define(const Expr& symbol, Int value) {
  const auto found = std::ranges::find(values_, symbol.atom(), symbol_in);
  if (found == values_.end()) {
    values_.emplace_back(symbol.atom(), value);
  } else {
    found->second = value;
  }
}

void Sizes::learn(const Exprs& shape, std::span<const Int> sizes) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Atom* atom = shape[axis].atom();
    if (atom && atom->is_leaf() && !knows(shape[axis])) values_.emplace_back(atom, sizes[axis]);
  }
}

bool Sizes::knows(const Expr& e) const {
  return std::ranges::all_of(e.leaves(),
                             [&](const Atom* leaf) { return std::ranges::count(values_, leaf, symbol_in) > 0; });
}

void Sizes::check(std::span<const Requirement> requirements) const {
  for (const auto& [nonnegative, message, source] : requirements) {
    if (!knows(nonnegative) || of(nonnegative) >= 0) continue;
    fail<InputError>("{}{}{}{}", source, source.empty() ? "" : ": ", message, describe(nonnegative));
  }
}

Int Sizes::of(const Atom& symbol) const {
  const auto found = std::ranges::find(values_, &symbol, symbol_in);
  ensure(found != values_.end(), "a symbol has no value");
  return found->second;
}

Int Sizes::of(const Expr& e) const {
  if (const auto number = e.constant()) return *number;
  return evaluate(e, [this](const Atom& symbol) { return of(symbol); });
}

Ints Sizes::of(const Exprs& shape) const {
  Ints sizes;
  sizes.reserve(shape.size());
  for (const Expr& extent : shape) sizes.push_back(of(extent));
  return sizes;
}

std::string Sizes::describe(const Expr& e) const {
  std::vector<std::string> parts;
  for (const Atom* symbol : e.leaves()) parts.push_back(fmt::format("{} is {}", symbol->name, of(*symbol)));
  return parts.empty() ? "" : fmt::format(", where {}", fmt::join(parts, " and "));
}

}  // namespace ferrule::sym
