// Options and reports speak of op kinds, op classes and the user's nodes. This relates them to primitives.
#pragma once

#include <map>
#include <set>

#include "ferrule/options.hpp"
#include "graph/graph.hpp"

namespace ferrule::passes {

enum class OpClass : std::uint8_t { movement, elementwise, reduction, compute };

/// "matmul", "attention", "conv", "softmax", "add", "gather"...
std::string_view kind_of(const ir::Node& node);
Names all_kinds();
/// Throws `OptionError` for a kind that does not exist.
void check_kinds(std::string_view option, const Names& kinds);

/// What each of the user's nodes was, before it was decomposed.
class Origins {
 public:
  Origins() = default;
  explicit Origins(const ir::Graph& hir) { add(hir); }

  /// The named op that a primitive is part of, or else its own kind.
  std::string_view kind_of(const ir::Node& node) const;
  OpClass class_of(const ir::Node& node) const;
  /// The half type that the user's node rounds its f32 work to, if it does.
  std::optional<DType> half_result_of(const ir::Node& node) const;
  bool is_attention_gradient(const ir::Node& node) const;
  Names names() const;

 private:
  void add(const ir::Graph& hir);

  struct Origin {
    OpClass op_class = OpClass::movement;
    std::string_view named_op;
    std::optional<DType> half_result;
    bool is_attention_gradient = false;
  };
  std::map<std::string, Origin> origins_;
};

}  // namespace ferrule::passes
