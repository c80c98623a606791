// One ONNX node, as its converter sees it.
#pragma once

#include <deque>
#include <set>

#include "ferrule/options.hpp"
#include "import/onnx/proto.hpp"
#include "ops/ops.hpp"

namespace ferrule::onnx {

using ir::Builder;
using ir::Shape;
using ir::Value;
using ir::Values;

class Importer;
struct Scope;

/// A map, or a sequence of maps that have the same keys.
struct Map {
  Value keys = nullptr;    ///< i64[n]
  Value values = nullptr;  ///< [n], or [maps, n].
  bool has_string_keys = false;
};

/// What a name in an ONNX graph stands for. Sequences and optionals exist only here, so their lengths are fixed.
struct Item {
  enum class Kind : std::uint8_t { absent, tensor, sequence, map, failed };

  Item() = default;
  Item(Value tensor) : kind(tensor ? Kind::tensor : Kind::absent), value(tensor) {}
  explicit Item(Values elements) : kind(Kind::sequence), sequence(std::move(elements)) {}
  explicit Item(Map entries) : kind(Kind::map), map(entries) {}

  Kind kind = Kind::absent;  ///< An optional is absent, or else is its content.
  Value value = nullptr;
  Values sequence;
  Map map;
  bool holds_strings = false;  ///< As their codes: see `strings.hpp`.
};
using Items = std::vector<Item>;

inline Item as_strings_if(bool holds_strings, Item item) {
  item.holds_strings = holds_strings;
  return item;
}

/// Converters throw `ModelError` through `fail`; the importer adds the node's name. An attribute that a converter never
/// asks for is refused afterwards, and so is an input past the last that it asks about.
class Call {
 public:
  Call(Importer& importer, const Scope& scope, const NodeProto& node, Items inputs, Int opset);

  Builder& b;
  const Int opset;  ///< Of the node's domain.

  Text op_type() const { return node_.op_type; }
  /// Whether PyTorch's exporter says that the node came from this op, or from inside a module of this class.
  bool is_traced_from(Text op) const { return node_.traced_from.find(op) != Text::npos; }

  // Inputs. One that is left out, or named "", is absent.
  std::size_t input_count() const { return inputs_.size(); }
  const Item& item(std::size_t i) const;
  bool has(std::size_t i) const { return item(i).kind != Item::Kind::absent; }
  Value input(std::size_t i) const;
  /// Null if absent.
  Value optional(std::size_t i) const { return has(i) ? input(i) : nullptr; }
  Values inputs() const;
  /// For a node that is converted as another op, or as a later version of its own.
  void replace_input(std::size_t i, Item input);
  void replace_attribute(AttributeProto attribute);

  // The elements of a tensor, from the cheapest way to know them to the dearest.
  /// Only if they are the same in every run.
  std::optional<Tensor> known(Value x) const;
  /// Only if they are integers or booleans that follow from sizes.
  std::optional<Exprs> known_integers(Value x) const;
  /// Always: if they depend on data, the host reads them during the run. `sizes` are never negative.
  Exprs sizes(Value x) const;
  Exprs signed_sizes(Value x) const;
  /// For values that decide structure, such as axes. If they depend on inputs or sizes, the model is compiled once for
  /// each value of those.
  Tensor fixed(Value x) const;
  Ints fixed_integers(Value x) const;
  std::vector<double> fixed_reals(Value x) const;
  Int fixed(Expr size) const;

  // Attributes. With no default, they are required.
  bool has_attribute(Text name) const { return attributes_.contains(name); }
  Int integer(Text name, std::optional<Int> otherwise = std::nullopt);
  bool flag(Text name, bool otherwise = false) { return integer(name, otherwise ? 1 : 0) != 0; }
  double real(Text name, std::optional<double> otherwise = std::nullopt);
  Text text(Text name, std::optional<Text> otherwise = std::nullopt);
  /// Refuses any value but the listed ones, of which the first is the default.
  Text choice(Text name, std::initializer_list<Text> accepted);
  Ints integers(Text name, const std::optional<Ints>& otherwise = std::nullopt);
  std::vector<double> reals(Text name, const std::optional<std::vector<double>>& otherwise = std::nullopt);
  std::vector<Text> texts(Text name, const std::optional<std::vector<Text>>& otherwise = std::nullopt);
  /// Dense or sparse.
  Tensor tensor(Text name);
  /// The same as a constant, which may hold strings.
  Item constant_attribute(Text name);
  /// Of a string that one of the attributes holds as data.
  Int code_of(Text string) const;
  const GraphProto& graph(Text name);
  /// Accepts an attribute that cannot change the result.
  void ignore(Text name) { used_.insert(name); }
  /// All of them, with a function's references resolved.
  const std::map<Text, const AttributeProto*>& attributes() const { return attributes_; }

  // Outputs. A converter returns the first, and sets the others that are wanted.
  std::size_t output_count() const { return node_.outputs.size(); }
  bool wants(std::size_t i) const { return i < output_count() && !node_.outputs[i].empty(); }
  void set(std::size_t i, Item output);
  /// Sets them all, and returns the first.
  Item set_all(const Items& outputs);

  /// Converts a subgraph into `builder`, which is `b` or a region's.
  Items call_graph(Builder& builder, const GraphProto& body, const Items& arguments) const;
  /// The same for the body of a loop that the host runs.
  Items call_loop_body(Builder& builder, const GraphProto& body, const Items& arguments, Value iteration) const;
  /// The iteration of each such loop around this node, outermost first.
  const Values& iterations() const;
  /// A different number on every call, so that no two nodes draw the same random numbers.
  Int next_random_stream() const;
  const Rng& rng() const;
  bool is_for_training() const;
  /// Whether a loop of this many iterations is unrolled. Nested loops share the limit, so that they cannot multiply.
  bool unrolls(Int trips);
  /// The outermost graph's builder, which alone can declare state.
  Builder& top_builder() const;

  /// Checks what the converter did, and gives the outputs.
  Items finish(Item first);

 private:
  const AttributeProto* attribute(Text name, bool is_required);

  Importer& importer_;
  const Scope& scope_;
  const NodeProto& node_;
  Items inputs_;
  mutable std::size_t asked_inputs_ = 0;
  std::map<std::size_t, Item> outputs_;
  std::map<Text, const AttributeProto*> attributes_;
  std::deque<AttributeProto> replaced_attributes_;
  std::set<Text> used_;
  Int unrolled_trips_ = 1;
};

using Converter = Item (*)(Call&);

struct OpRow {
  Text name;  ///< "Add", or "domain::Name" outside the default domain.
  Converter convert;
};
using OpRows = std::vector<OpRow>;

/// Every built-in op, by name. Each file in `ops/` gives a family of them.
const std::map<Text, Converter>& converters();

}  // namespace ferrule::onnx
