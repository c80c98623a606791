// Tensor types with symbolic shapes, and the values that a set of inputs gives to their symbols.
#pragma once

#include "base/check.hpp"
#include "sym/expr.hpp"

namespace ferrule::sym {

struct Type {
  DType dtype = DType::f32;
  Exprs shape;

  bool operator==(const Type&) const = default;
};

/// Such as "f32[batch, 384]".
std::string to_string(const Type& type);
/// The sizes, if they are all numbers.
std::optional<Ints> fixed_sizes(std::span<const Expr> shape);

struct Port {
  std::string name;
  Type type;
  /// Of a size input, which is i64 and on the host: the size that each element is.
  Exprs sizes;
};

/// A condition on sizes that could not be proved, and is checked when they are known.
struct Requirement {
  Expr nonnegative;
  std::string message;
  std::string source;
};

class Sizes {
 public:
  Sizes() = default;
  /// Throws `InputError` unless the tensors fit the ports and meet the requirements.
  Sizes(std::span<const Port> ports, std::span<const Tensor> tensors, std::span<const Requirement> requirements);

  /// Gives a symbol its value, or a new one.
  void define(const Expr& symbol, Int value);
  /// Each extent that is a lone symbol with no value yet takes that of its axis.
  void learn(const Exprs& shape, std::span<const Int> sizes);
  /// Checks those requirements whose symbols all have values.
  void check(std::span<const Requirement> requirements) const;
  bool knows(const Expr& e) const;

  Int of(const Atom& symbol) const;
  Int of(const Expr& e) const;
  Ints of(const Exprs& shape) const;

 private:
  void learn(const Port& port, const Tensor& tensor);
  void check(const Port& port, const Tensor& tensor) const;
  std::string describe(const Expr& e) const;

  std::vector<std::pair<Ref<Atom>, Int>> values_;
};

}  // namespace ferrule::sym
