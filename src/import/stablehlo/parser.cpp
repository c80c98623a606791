#include "import/stablehlo/parser.hpp"

#include <algorithm>

#include "base/interrupt.hpp"
#include "import/mlir/literals.hpp"

namespace ferrule::stablehlo {
namespace {

// One short token can declare many results.
constexpr std::size_t max_values = std::size_t{1} << 22;

bool is_return(const Operation& op) { return op.name == "func.return" || op.name == "stablehlo.return"; }

Attributes items_of(const Attributes& attributes, std::string_view name) {
  const Attribute* found = find_attribute(attributes, name);
  return found ? found->items : Attributes();
}

}  // namespace

Module Parser::module() {
  aliases();
  if (in_.accept("module")) {
    if (in_.peek() == '@') read_symbol(in_);
    if (in_.accept("attributes")) read_dictionary(in_);
    in_.expect("{");
    module_items();
    in_.expect("}");
  } else if (in_.accept("\"builtin.module\"")) {
    for (const std::string_view token : {"(", ")"}) in_.expect(token);
    if (in_.peek() == '<') in_.skip_group();
    for (const std::string_view token : {"(", "{"}) in_.expect(token);
    module_items();
    for (const std::string_view token : {"}", ")"}) in_.expect(token);
    read_dictionary(in_);
    for (const std::string_view token : {":", "(", ")", "->", "(", ")"}) in_.expect(token);
  } else {
    module_items();
  }
  aliases();
  if (in_.peek() != '\0') in_.refuse("there is more text after the module");
  module_.entry = module_.functions.size() == 1 ? module_.functions.begin()->first : "main";
  if (!module_.functions.contains(module_.entry)) in_.refuse("there is no function @main");
  return std::move(module_);
}

void Parser::aliases() {
  while (in_.peek() == '#') {
    const std::string alias(in_.word());
    in_.expect("=");
    const std::string_view location = in_.location();
    if (location.empty()) in_.refuse("only locations can have aliases");
    if (std::string name = name_in(location, module_); !name.empty()) module_.location_names[alias] = std::move(name);
  }
}

void Parser::module_items() {
  while (in_.peek() != '}' && in_.peek() != '#' && in_.peek() != '\0') {
    // A mesh of devices matters only to the ops that name it.
    if (in_.accept("sdy.mesh") || in_.accept("\"sdy.mesh\"")) {
      in_.skip_line();
    } else {
      function();
    }
  }
}

void Parser::function() {
  Function function{.line = in_.line(), .column = in_.column()};
  std::string name;
  value_count_ = 0;
  if (in_.accept("\"func.func\"")) {
    Operation op;
    generic_form(op);
    const Attribute* symbol = find_attribute(op.attributes, "sym_name");
    if (!symbol || op.regions.size() != 1) in_.refuse("a function needs a name and a body");
    name = symbol->text;
    function.body = std::move(op.regions.front());
    function.argument_attributes = items_of(op.attributes, "arg_attrs");
    function.result_attributes = items_of(op.attributes, "res_attrs");
  } else {
    in_.expect("func.func");
    if (!in_.accept("public")) in_.accept("private");
    name = read_symbol(in_);
    std::vector<Declared> arguments;
    in_.expect("(");
    in_.list(")", [&] {
      arguments.push_back(declared());
      function.argument_attributes.push_back({.items = arguments.back().attributes});
    });
    const bool has_results = in_.accept("->");
    if (has_results && in_.accept("(")) {
      in_.list(")", [&] {
        read_type(in_);
        function.result_attributes.push_back({.items = read_dictionary(in_)});
      });
    } else if (has_results) {
      read_type(in_);
    }
    if (in_.accept("attributes")) read_dictionary(in_);
    function.body = region(std::move(arguments));
  }
  function.value_count = value_count_;
  if (!module_.functions.emplace(name, std::move(function)).second) in_.refuse("@{} is defined twice", name);
}

Parser::Declared Parser::declared() {
  if (in_.peek() != '%') in_.expect("%");
  Declared argument{.id = in_.word()};
  in_.expect(":");
  argument.type = read_type(in_);
  argument.attributes = read_dictionary(in_);
  argument.name = name_in(in_.location(), module_);
  return argument;
}

Region Parser::region(std::vector<Declared> arguments) {
  in_.expect("{");
  if (++depth_ > max_nesting) in_.refuse("regions nest deeper than the limit of {}", max_nesting);
  if (arguments.empty() && in_.peek() == '^') {
    in_.word();
    if (in_.accept("(")) in_.list(")", [&] { arguments.push_back(declared()); });
    in_.expect(":");
  }
  const std::size_t outer_names = defined_.size();
  Region region;
  for (Declared& argument : arguments) {
    define(argument.id, {value_count_});
    region.arguments.push_back({value_count_++, std::move(argument.type), std::move(argument.name)});
  }
  while (true) {
    if (in_.peek() == '}') in_.refuse("a region ends without a return");
    Operation op = operation();
    // Other dialects end their regions in their own way, and are refused by name later.
    if (is_return(op) || (in_.peek() == '}' && op.name.ends_with(".return"))) {
      region.returned = std::move(op.operands);
      break;
    }
    region.operations.push_back(std::move(op));
  }
  in_.expect("}");
  for (; defined_.size() > outer_names; defined_.pop_back()) values_.erase(defined_.back());
  --depth_;
  return region;
}

Operation Parser::operation() {
  allow_interrupt();
  std::vector<std::pair<std::string_view, ValueIds>> names;
  Operation op;
  if (in_.peek() == '%') {
    in_.list("=", [&] {
      const std::string_view id = in_.word();
      if (values_.contains(id)) in_.refuse("{} is defined twice", id);
      const std::size_t count = in_.accept(":") ? mlir::parsed<std::size_t>(in_.number()).value_or(0) : 1;
      if (count == 0 || count > max_values || value_count_ + count > max_values)
        in_.refuse("{} has no results, or a function has more than the limit of {} values", id, max_values);
      ValueIds& values = names.emplace_back(id, count).second;
      for (ValueId& value : values) value = op.results.emplace_back(value_count_++);
    });
  }
  const bool is_generic = in_.peek() == '"';
  op.line = in_.line();
  op.column = in_.column();
  op.name = is_generic ? in_.string() : std::string(in_.word());
  if (is_generic) {
    generic_form(op);
  } else {
    custom_form(op);
  }
  op.location = in_.location();
  for (auto& [id, values] : names) define(id, std::move(values));
  return op;
}

// "name"(operands) <{properties}> (regions) {attributes} : (types) -> types
void Parser::generic_form(Operation& op) {
  in_.expect("(");
  in_.list(")", [&] { op.operands.push_back(use()); });
  if (in_.accept("<")) {
    op.attributes = read_dictionary(in_);
    in_.expect(">");
  }
  if (in_.accept("(")) in_.list(")", [&] { op.regions.push_back(region()); });
  std::ranges::move(read_dictionary(in_), std::back_inserter(op.attributes));
  in_.expect(":");
  read_types(in_);
  in_.expect("->");
  op.result_types = read_types(in_);
}

void Parser::define(std::string_view id, ValueIds values) {
  if (!values_.emplace(id, std::move(values)).second) in_.refuse("{} is defined twice", id);
  defined_.push_back(id);
}

ValueId Parser::use() {
  if (in_.peek() != '%') in_.expect("%");
  const std::string_view id = in_.word();
  const auto found = values_.find(id);
  if (found == values_.end()) in_.refuse("{} is not defined", id);
  if (!in_.accept("#")) return found->second.front();
  const auto position = mlir::parsed<std::size_t>(in_.number());
  if (!position || *position >= found->second.size()) in_.refuse("{} has {} results", id, found->second.size());
  return found->second[*position];
}

Module parse_module(std::string_view text) { return Parser(text).module(); }

std::string name_in(std::string_view location, const Module& module) {
  if (const auto found = module.location_names.find(location); found != module.location_names.end())
    return found->second;
  if (!location.starts_with('"')) return "";
  Scanner in(location);
  const std::string name = in.string();
  return in.peek() == ':' ? "" : name;
}

}  // namespace ferrule::stablehlo
