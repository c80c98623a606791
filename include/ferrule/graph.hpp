#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ferrule/options.hpp"
#include "ferrule/tensor.hpp"

namespace ferrule {

namespace detail {
struct Access;
struct GraphState;
}  // namespace detail

/// The size of an axis: a number, a named symbol, or arithmetic on them.
class FERRULE_API Dim {
 public:
  Dim(std::int64_t size);
  Dim(int size) : Dim(std::int64_t{size}) {}
  Dim(const std::string& symbol);
  Dim(const char* symbol) : Dim(std::string(symbol)) {}

  /// The size, where it is a number.
  std::optional<std::int64_t> size() const;
  /// The size once symbols have these values; nothing if one is missing.
  std::optional<std::int64_t> size(const DimBinding& symbols) const;
  /// The names of the symbols in it.
  std::vector<std::string> symbols() const;
  std::string text() const;

  bool operator==(const Dim&) const = default;

 private:
  Dim() = default;
  std::shared_ptr<const void> expression_;
  friend struct detail::Access;
};

FERRULE_API Dim operator+(Dim a, Dim b);
FERRULE_API Dim operator-(Dim a, Dim b);
FERRULE_API Dim operator*(Dim a, Dim b);
/// Rounds down.
FERRULE_API Dim operator/(Dim a, Dim b);

class Graph;

/// A tensor in a graph that is being built.
class FERRULE_API Value {
 public:
  DType dtype() const;
  std::vector<Dim> shape() const;
  Graph graph() const;

 private:
  Value() = default;
  std::shared_ptr<detail::GraphState> graph_;
  const void* node_ = nullptr;
  friend struct detail::Access;
};

/// Builds a model. Copies refer to the same graph. Mistakes throw `ModelError` at once.
class FERRULE_API Graph {
 public:
  explicit Graph(const std::string& name = "graph");

  Value input(const std::string& name, const std::vector<Dim>& shape, DType dtype = DType::f32);
  /// An input i64[sizes.size()] whose elements are these sizes, for those that no tensor's shape gives. It is passed
  /// on the host, and kernels get its elements as arguments.
  Value size_input(const std::string& name, const std::vector<Dim>& sizes);
  /// The input or param that was declared with this name.
  Value find(const std::string& name) const;
  /// A weight of fixed shape that `Model::set_param` gives its value, before the first run and at any time after.
  Value param(const std::string& name, const std::vector<Dim>& shape, DType dtype = DType::f32);
  /// The same, starting as a copy of `initial`.
  Value param(const std::string& name, const Tensor& initial);
  /// Copies the elements.
  Value constant(const Tensor& value);
  /// A constant that shares the elements, which must not change until the graph has been compiled.
  Value weights(const Tensor& value);
  /// The f32 tensor that blocks stand for, sharing them likewise. A matrix [outputs, inputs] stays quantized where it
  /// is gathered from, or multiplied by its transpose. With `rounds_activations`, that product may round its other
  /// operand to 8 bits.
  Value weights(const PackedBlocks& blocks, const std::vector<std::int64_t>& shape, bool rounds_activations = false);
  Value scalar(double value, DType dtype = DType::f32);
  /// The size that `dim` has in a run, as an i64 scalar.
  Value size(Dim dim);
  /// 0, 1, ... as i64.
  Value arange(Dim length);
  /// A tensor of fixed shape that lasts from run to run, and starts as zeros.
  Value state(const std::string& name, const std::vector<Dim>& shape, DType dtype = DType::f32);
  /// Gives `state` its value for the next run.
  void update(const Value& state, const Value& value);
  void output(const std::string& name, const Value& value);
  /// A tensor that is defined element by element: `body` is given an i64 index for each axis, and reads with
  /// `element_at`. It runs as a kernel of its own, unless `raise_kernels` is set.
  Value kernel(const std::vector<Dim>& shape, const std::function<Value(const std::vector<Value>&)>& body);
  /// Inside a kernel's body: the sum of `term(k)` for k from 0 to `count`. `raise_kernels` makes a sum of products a
  /// matrix product.
  Value sum_over(Dim count, const std::function<Value(const Value&)>& term);
  /// Groups the nodes that `build` adds under a label, which starts their names in reports and errors.
  Value block(const std::string& label, const std::string& kind, const std::function<Value()>& build);
  /// Adds a graph with the same inputs, outputs and states, but more fixed sizes. It is compiled too, shares equal
  /// weights, and runs instead whenever the inputs have those sizes.
  void add_special_case(const Graph& special);
  /// Text for the model's metadata, which its artifacts keep.
  void set_notes(const std::string& text);

 private:
  explicit Graph(std::shared_ptr<detail::GraphState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::GraphState> state_;
  friend struct detail::Access;
};

}  // namespace ferrule
