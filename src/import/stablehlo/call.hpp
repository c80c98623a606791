// What a converter sees of one op: its operands as values of the graph, and its attributes, checked.
#pragma once

#include <functional>

#include "import/stablehlo/syntax.hpp"
#include "ops/shorthand.hpp"

namespace ferrule::stablehlo {

using ir::Builder, ir::Shape, ir::Value, ir::Values;

/// A StableHLO value. The graph has no complex numbers, so such a tensor is two.
struct Item {
  Item() = default;
  Item(Value real_part, Value imaginary_part = nullptr) : real(real_part), imaginary(imaginary_part) {}

  Value real = nullptr;  ///< Null if the op that gives it was refused.
  Value imaginary = nullptr;
};
using Items = std::vector<Item>;

inline bool is_complex(const Item& item) { return item.imaginary != nullptr; }
inline bool is_empty(const Item& item) { return item.real->elements() == 0; }

/// The tensors of all items in one list, and back.
Values parts_of(const Items& items);
Items grouped_like(const Items& model, const Values& parts);

/// The same tensor, with sizes that must equal these and are from now on spelled so.
Value conformed(Builder& b, Value x, const Shape& shape);

class Importer;
/// The values of one call of a function.
using Frame = Items;

class Call {
 public:
  Call(Importer& importer, Builder& builder, Frame& frame, const Operation& operation);

  Int size() const { return std::ssize(operands); }
  /// For an op that treats both parts alike, this is the part that is being converted.
  Value operator[](Int position) const;
  const Item& item(Int position) const;
  /// An operand that holds sizes. Those that depend on data are read by the host in each run.
  Exprs sizes(Int position) const;
  Exprs sizes(Int position, Int count) const;

  const Attribute* find(std::string_view name) const { return find_attribute(op.attributes, name); }
  const Attribute& attribute(std::string_view name) const;
  /// Empty if it is absent.
  std::string_view word(std::string_view name) const;
  bool flag(std::string_view name) const { return word(name) == "true"; }
  double real(std::string_view name) const;
  Int integer(std::string_view name, std::optional<Int> fallback = std::nullopt) const;
  /// In row-major order. Empty if it is absent.
  Ints integers(std::string_view name) const;
  Ints integers(std::string_view name, Int count, std::optional<Int> fallback = std::nullopt) const;
  /// Steps and window sizes, which are 1 if they are absent.
  Ints positive_integers(std::string_view name, Int count) const;
  Int axis(std::string_view name, Int rank) const;
  /// Distinct axes.
  Ints axes(std::string_view name, Int rank) const;

  const TensorType& result_type(std::size_t position = 0) const;
  Shape fixed_result_shape() const;
  /// Zeros of the declared types. Nothing if a size is dynamic.
  std::optional<Items> declared_zeros() const;

  const Region& region(std::size_t position) const;
  /// Converts a region of this op, in `builder`.
  Items run(Builder& builder, const Region& body, const Items& arguments) const;
  /// Converts the function that an attribute names.
  Items call(std::string_view attribute_name, const Items& arguments) const;
  /// The op's region at `position`, or for a custom call its `called_computations`, converted in `b`.
  std::function<Items(const Items&)> computation(std::size_t position = 0) const;
  /// A value of the function that the op is in.
  const Item& value(ValueId id) const { return frame_[id]; }

  Builder& b;
  const Operation& op;
  const Operation* following = nullptr;  ///< In the same region.
  Items operands;
  bool is_on_imaginary_part = false;

 private:
  Importer& importer_;
  Frame& frame_;
};

/// The axes below `rank` that are not listed.
Ints other_axes(const Ints& listed, Int rank);
Shape extents_of(Value x, const Ints& axes);
inline Exprs as_exprs(const Ints& numbers) { return {numbers.begin(), numbers.end()}; }

}  // namespace ferrule::stablehlo
