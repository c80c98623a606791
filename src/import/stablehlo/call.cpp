#include "import/stablehlo/call.hpp"

#include "import/mlir/literals.hpp"
#include "import/stablehlo/importer.hpp"
#include "import/stablehlo/known.hpp"
#include "ops/host.hpp"

namespace ferrule::stablehlo {
namespace {

// Past any size or padding, and small enough that a product of two does not overflow.
constexpr Int max_integer = (Int{1} << 31) - 1;
// Padding has two numbers for each axis.
constexpr Int max_listed = 2 * ir::max_rank;

Int checked(std::optional<Int> number, std::string_view name) {
  if (!number || *number > max_integer || *number < -max_integer)
    fail("the attribute '{}' must hold integers of at most {}", name, max_integer);
  return *number;
}

void append_integers(const Attribute& attribute, std::string_view name, Ints& into) {
  if (attribute.elements) {
    const Tensor& tensor = *attribute.elements;
    Int count = 1;
    for (const std::optional<Int> size : attribute.type.shape) count *= *size;
    if (count > max_listed || is_float(tensor.dtype())) fail("the attribute '{}' must be a few integers", name);
    for (Int i = 0; i < count; ++i) into.push_back(checked(element(tensor, i % tensor.size()).integer, name));
  } else if (attribute.text == "true" || attribute.text == "false") {
    into.push_back(attribute.text == "true" ? 1 : 0);
  } else if (!attribute.text.empty()) {
    into.push_back(checked(mlir::parsed<Int>(attribute.text), name));
  }
  for (const Attribute& item : attribute.items) append_integers(item, name, into);
  if (std::ssize(into) > max_listed) fail("the attribute '{}' must be a few integers", name);
}

}  // namespace

Values parts_of(const Items& items) {
  Values parts;
  for (const Item& item : items) {
    parts.push_back(item.real);
    if (item.imaginary) parts.push_back(item.imaginary);
  }
  return parts;
}

Items grouped_like(const Items& model, const Values& parts) {
  ensure(parts.size() == parts_of(model).size(), "values do not pair up as the complex numbers that they came from");
  Items items;
  auto next = parts.begin();
  for (const Item& like : model) {
    items.emplace_back(*next++);
    if (like.imaginary) items.back().imaginary = *next++;
  }
  return items;
}

Value conformed(Builder& b, Value x, const Shape& shape) {
  if (x->shape() == shape) return x;
  const std::string complaint = fmt::format("{} must have the shape {}", to_string(x->type), shape);
  if (x->shape().size() != shape.size()) fail("{}", complaint);
  for (int axis = 0; axis < x->rank(); ++axis) b.unify(x->extent(axis), shape[axis], complaint);
  return with_shape(b, x, shape);
}

Call::Call(Importer& importer, Builder& builder, Frame& frame, const Operation& operation)
    : b(builder), op(operation), importer_(importer), frame_(frame) {
  for (const ValueId id : op.operands) operands.push_back(frame[id]);
}

const Item& Call::item(Int position) const {
  if (position < 0 || position >= size()) fail("it needs more than {} operands", size());
  return operands[position];
}

Value Call::operator[](Int position) const {
  const auto& [real, imaginary] = item(position);
  return is_on_imaginary_part && imaginary ? imaginary : real;
}

Exprs Call::sizes(Int position) const {
  const Value x = item(position).real;
  const auto count = x->elements().constant();
  if (!is_integer(x->dtype()) || !count || *count > max_listed)
    fail("operand {} must be a few integers, not {}", position, to_string(x->type));
  Exprs sizes;
  for (Int i = 0; i < *count; ++i) {
    const std::optional<Expr> size = known_size(b, x, ir::unflatten(i, x->shape()));
    if (!size) return read_integers(b, x);
    if (size->constant()) checked(size->constant(), fmt::format("operand {}", position));
    sizes.push_back(*size);
  }
  return sizes;
}

Exprs Call::sizes(Int position, Int count) const {
  Exprs found = sizes(position);
  if (std::ssize(found) != count) fail("operand {} must hold {} sizes, not {}", position, count, found.size());
  return found;
}

const Attribute& Call::attribute(std::string_view name) const {
  const Attribute* found = find(name);
  if (!found) fail("it lacks the attribute '{}'", name);
  return *found;
}

std::string_view Call::word(std::string_view name) const {
  const Attribute* found = find(name);
  return found ? std::string_view(found->text) : "";
}

double Call::real(std::string_view name) const {
  const auto number = mlir::parsed<double>(attribute(name).text);
  if (!number) fail("the attribute '{}' must be a number", name);
  return *number;
}

Int Call::integer(std::string_view name, std::optional<Int> fallback) const {
  return fallback && !find(name) ? *fallback : checked(mlir::parsed<Int>(attribute(name).text), name);
}

Ints Call::integers(std::string_view name) const {
  Ints numbers;
  if (const Attribute* found = find(name)) append_integers(*found, name, numbers);
  return numbers;
}

Ints Call::integers(std::string_view name, Int count, std::optional<Int> fallback) const {
  Ints numbers = integers(name);
  if (numbers.empty() && fallback) numbers.assign(count, *fallback);
  if (std::ssize(numbers) != count)
    fail("the attribute '{}' must have {} numbers, not {}", name, count, numbers.size());
  return numbers;
}

Ints Call::positive_integers(std::string_view name, Int count) const {
  Ints numbers = integers(name, count, 1);
  if (std::ranges::any_of(numbers, [](Int number) { return number < 1; }))
    fail("the attribute '{}' must be positive, not {}", name, numbers);
  return numbers;
}

Int Call::axis(std::string_view name, Int rank) const { return ir::checked_axis(integer(name), rank); }

Ints Call::axes(std::string_view name, Int rank) const {
  const Ints listed = integers(name);
  for (const Int axis : listed) {
    if (axis < 0 || axis >= rank || std::ranges::count(listed, axis) > 1)
      fail("the attribute '{}' must list different axes below {}, not {}", name, rank, listed);
  }
  return listed;
}

const TensorType& Call::result_type(std::size_t position) const {
  if (position >= op.result_types.size()) fail("it needs more than {} results", op.result_types.size());
  return op.result_types[position];
}

Shape Call::fixed_result_shape() const {
  Shape shape;
  for (const std::optional<Int> size : result_type().shape) {
    if (!size) fail("its result must have fixed sizes");
    shape.emplace_back(*size);
  }
  return shape;
}

std::optional<Items> Call::declared_zeros() const {
  Items zeros;
  for (const TensorType& type : op.result_types) {
    if (std::ranges::count(type.shape, std::optional<Int>()) > 0) return std::nullopt;
    Shape shape;
    for (const std::optional<Int> size : type.shape) shape.emplace_back(*size);
    const Value part = full(b, shape, 0, type.dtype);
    zeros.emplace_back(part, type.is_complex ? part : nullptr);
  }
  return zeros;
}

const Region& Call::region(std::size_t position) const {
  if (position >= op.regions.size()) fail("it needs more than {} regions", op.regions.size());
  return op.regions[position];
}

Items Call::run(Builder& builder, const Region& body, const Items& arguments) const {
  return importer_.convert_region(builder, frame_, body, arguments);
}

Items Call::call(std::string_view attribute_name, const Items& arguments) const {
  const Attribute& named = attribute(attribute_name);
  return importer_.convert_function(b, named.items.empty() ? named.text : named.items.front().text, arguments);
}

std::function<Items(const Items&)> Call::computation(std::size_t position) const {
  return [this, position](const Items& arguments) {
    return op.regions.empty() ? call("called_computations", arguments) : run(b, region(position), arguments);
  };
}

Ints other_axes(const Ints& listed, Int rank) {
  Ints others = ir::axes_between(0, rank);
  std::erase_if(others, [&](Int axis) { return std::ranges::count(listed, axis) > 0; });
  return others;
}

Shape extents_of(Value x, const Ints& axes) {
  Shape extents;
  for (const Int axis : axes) extents.push_back(x->extent(axis));
  return extents;
}

}  // namespace ferrule::stablehlo
