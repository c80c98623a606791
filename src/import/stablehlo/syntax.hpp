// A StableHLO module as its text has it. Both printed forms give the same tree, with the generic form's names.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/number.hpp"

namespace ferrule::stablehlo {

/// Of attributes, and of regions and calls together.
constexpr int max_nesting = 64;

struct TensorType {
  DType dtype = DType::f32;  ///< Of each part, if it is complex.
  bool is_complex = false;
  std::vector<std::optional<Int>> shape;  ///< Null for `?`.
  /// The name of a type that Ferrule lacks, such as a token. It is an error only where it is used.
  std::string unsupported;
};

/// A word, a list, a dictionary or a tensor.
struct Attribute {
  std::string name;  ///< In the dictionary that holds it.
  std::string text;  ///< A number, a string, a symbol without its `@`, or the member of an enum.
  std::vector<Attribute> items;
  /// Complex numbers have a last axis of 2. If one element stands for all, the tensor holds only that.
  std::optional<Tensor> elements;
  TensorType type;  ///< Of the elements.
};
using Attributes = std::vector<Attribute>;

/// Also looks among the fields of attributes, such as those of `dimension_numbers`. Null if there is none.
const Attribute* find_attribute(const Attributes& attributes, std::string_view name);

/// The values of a function, with those of its regions, are numbered from 0.
using ValueId = std::size_t;
using ValueIds = std::vector<ValueId>;

struct Argument {
  ValueId id = 0;
  TensorType type;
  std::string name;  ///< From its location. It may be empty.
};

struct Operation;

struct Region {
  std::vector<Argument> arguments;
  std::vector<Operation> operations;
  ValueIds returned;
};

struct Operation {
  std::string name;
  ValueIds operands;
  ValueIds results;
  std::vector<TensorType> result_types;
  Attributes attributes;
  std::vector<Region> regions;
  std::string location;  ///< What is inside its `loc(...)`.
  int line = 0;
  int column = 0;
};

struct Function {
  Region body;
  std::size_t value_count = 0;
  /// One dictionary for each, or fewer.
  Attributes argument_attributes;
  Attributes result_attributes;
  int line = 0;
  int column = 0;
};

struct Module {
  std::map<std::string, Function, std::less<>> functions;
  std::string entry;
  /// The name that each alias of a location gives, such as "jit(f)/Dense_0/dot_general" for "#loc7".
  std::map<std::string, std::string, std::less<>> location_names;
};

/// Errors give the line and column. The result needs nothing of `text`.
Module parse_module(std::string_view text);

/// The name in a location, or nothing if it has none or only points into a file.
std::string name_in(std::string_view location, const Module& module);

}  // namespace ferrule::stablehlo
