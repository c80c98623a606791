// A recursive-descent parser. `parser.cpp` has modules, regions and the generic form, and `custom_forms.cpp` has the
// syntax of each op's own, which is what JAX prints.
#pragma once

#include <unordered_map>

#include "import/stablehlo/attributes.hpp"

namespace ferrule::stablehlo {

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Module module();

 private:
  /// An argument, before its region opens.
  struct Declared {
    std::string_view id;
    TensorType type;
    Attributes attributes;
    std::string name;
  };

  void aliases();
  void module_items();
  void function();
  Declared declared();
  /// `{ ... }`, whose arguments are these or else those of its block.
  Region region(std::vector<Declared> arguments = {});
  Operation operation();
  void generic_form(Operation& op);

  void custom_form(Operation& op);
  void custom_parts(Operation& op);
  void custom_attribute(Operation& op, std::string_view key);
  void slice_ranges(Operation& op);
  void custom_types(Operation& op);
  void while_form(Operation& op);
  void reduce_form(Operation& op);

  void define(std::string_view id, ValueIds values);
  ValueId use();

  Scanner in_;
  Module module_;
  /// The values in scope under each name, and those names in the order of their definitions.
  std::unordered_map<std::string_view, ValueIds> values_;
  std::vector<std::string_view> defined_;
  std::size_t value_count_ = 0;
  int depth_ = 0;
};

}  // namespace ferrule::stablehlo
