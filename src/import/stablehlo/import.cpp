// The boundary of the graph: the names of its inputs, outputs and sizes.
//
// The types of `jax.export` say only `?`. Its @main reads the sizes, asserts how they relate, and passes them to an
// inner function whose arguments have the user's names. Converting that prelude once, with a symbol for each `?`,
// recovers all three. A complex tensor crosses the boundary with a last axis of 2.
#include "import/stablehlo/import.hpp"

#include "import/mlir/module.hpp"
#include "import/stablehlo/importer.hpp"
#include "import/stablehlo/known.hpp"
#include "ops/movement.hpp"

namespace ferrule::stablehlo {
namespace {

using ir::Port;

std::string note_on(const Attributes& dictionaries, std::size_t position, std::string_view key) {
  const Attribute* found = position < dictionaries.size() ? find_attribute(dictionaries[position].items, key) : nullptr;
  return found ? found->text : "";
}

/// Names that are missing or not unique become the prefix and a position.
void make_distinct(std::vector<std::string>& names, std::string_view prefix) {
  const std::multiset<std::string> given(names.begin(), names.end());
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i].empty() || given.count(names[i]) > 1) names[i] = fmt::format("{}{}", prefix, i);
  }
}

std::vector<Port> anonymous_inputs(const Function& main) {
  std::vector<Port> ports;
  for (const Argument& argument : main.body.arguments) {
    if (!argument.type.unsupported.empty()) {
      fail("line {}, column {}: argument {} has the type '{}', which is not supported", main.line, main.column,
           ports.size(), argument.type.unsupported);
    }
    Port port{fmt::format("arg{}", ports.size()), {argument.type.dtype}};
    Shape& shape = port.type.shape;
    for (const std::optional<Int> size : argument.type.shape)
      shape.push_back(size ? Expr(*size) : sym::symbol(fmt::format("{}_size{}", port.name, shape.size())));
    if (argument.type.is_complex) shape.emplace_back(2);
    ports.push_back(std::move(port));
  }
  return ports;
}

Items declare_inputs(Builder& b, const Function& main, const std::vector<Port>& ports) {
  Items items;
  for (std::size_t i = 0; i < ports.size(); ++i) {
    b.set_source(ports[i].name);
    const Value x = input(b, ports[i].name, ports[i].type);
    items.push_back(main.body.arguments[i].type.is_complex ? Item(pick(b, x, -1, 0), pick(b, x, -1, 1)) : x);
  }
  return items;
}

/// What the prelude of `jax.export` says of the anonymous symbols, and of the arguments.
class Prelude {
 public:
  Prelude(const Module& module, const std::vector<Port>& ports) {
    const Function& main = module.functions.at(module.entry);
    for (const Argument& argument : main.body.arguments) names.push_back(argument.name);
    const Operation* last = main.body.operations.empty() ? nullptr : &main.body.operations.back();
    const Attribute* callee = last ? find_attribute(last->attributes, "callee") : nullptr;
    if (!callee || callee->text != "_wrapped_jax_export_main" || !module.functions.contains(callee->text)) return;

    frame_.resize(main.value_count);
    const Items inputs = declare_inputs(b_, main, ports);
    for (std::size_t i = 0; i < inputs.size(); ++i) frame_[main.body.arguments[i].id] = inputs[i];
    const std::span before_call(main.body.operations.data(), last);
    Importer importer(module);
    for (const Operation& op : before_call) importer.convert_operation(b_, frame_, op);
    learn_names(main, *last, module.functions.at(callee->text));
    for (const Operation& op : before_call) {
      const Attribute* target = find_attribute(op.attributes, "call_target_name");
      if (target && target->text == "shape_assertion" && !op.operands.empty()) learn_equality(op.operands.front());
    }
  }

  Shape with_user_sizes(const Shape& shape) const {
    return sym::substitute(shape, [&](const sym::Atom& leaf) {
      return sizes_.contains(&leaf) ? std::optional(sizes_.find(&leaf)->second) : std::nullopt;
    });
  }

  std::vector<std::string> names;

 private:
  std::optional<Expr> size_in(Value x) { return x && x->rank() == 0 ? known_size(b_, x) : std::nullopt; }
  bool is_anonymous(const std::optional<Expr>& size) const {
    return size && size->atom() && size->atom()->is_leaf() && !sizes_.contains(size->atom());
  }

  void learn_names(const Function& main, const Operation& call, const Function& inner) {
    for (std::size_t i = 0; i < std::min(call.operands.size(), inner.body.arguments.size()); ++i) {
      const auto outer = std::ranges::find(main.body.arguments, call.operands[i], &Argument::id);
      if (outer != main.body.arguments.end()) names[outer - main.body.arguments.begin()] = inner.body.arguments[i].name;
      const std::string size_name = note_on(inner.argument_attributes, i, "jax.global_constant");
      const std::optional<Expr> size = size_in(frame_[call.operands[i]].real);
      if (!size_name.empty() && is_anonymous(size)) sizes_.emplace(size->atom(), sym::symbol(size_name));
    }
  }

  /// The size must follow from named ones, since a run learns each symbol from an axis that is just that symbol.
  void learn_equality(ValueId asserted) {
    const Value condition = frame_[asserted].real;
    if (!condition || !is_map(condition, Scalar::eq)) return;
    const std::optional<Expr> size = size_in(condition->input(0));
    const std::optional<Expr> formula = size_in(condition->input(1));
    const auto is_settled = [&](const sym::Atom* leaf) { return sizes_.contains(leaf); };
    if (is_anonymous(size) && formula && std::ranges::all_of(formula->leaves(), is_settled))
      sizes_.emplace(size->atom(), with_user_sizes({*formula}).front());
  }

  Builder b_;
  Frame frame_;
  sym::AtomMap<Expr> sizes_;
};

std::vector<Port> inputs_of(const Module& module) {
  std::vector<Port> ports = anonymous_inputs(module.functions.at(module.entry));
  Prelude prelude(module, ports);
  make_distinct(prelude.names, "arg");
  for (std::size_t i = 0; i < ports.size(); ++i) {
    ports[i].name = prelude.names[i];
    ports[i].type.shape = prelude.with_user_sizes(ports[i].type.shape);
  }
  return ports;
}

}  // namespace

bool looks_like_stablehlo(std::string_view text) {
  const auto has = [&](std::string_view part) { return text.find(part) != std::string_view::npos; };
  if (!mlir::looks_like_mlir(text) && !text.starts_with("\"func.func\"")) return false;
  if (text.starts_with("ML")) return false;  // Bytecode, which the reader of the ONNX dialect refuses for both.
  return !has("= onnx.") && !has("= \"onnx.") && (has("stablehlo.") || has("chlo.") || has("mhlo.") || has("jax."));
}

ir::Graph import_module(std::string_view text) {
  const Module module = parse_module(text);
  const Function& main = module.functions.at(module.entry);
  Importer importer(module);
  Builder b(module.entry);
  Items results;
  try {
    results = importer.convert_function(b, module.entry, declare_inputs(b, main, inputs_of(module)));
  } catch (const AlreadyReported&) {
    importer.report_blockers();
    internal_error("an op was refused silently");
  }
  importer.report_blockers();

  std::vector<std::string> names;
  for (std::size_t i = 0; i < results.size(); ++i)
    names.push_back(note_on(main.result_attributes, i, "jax.result_info"));
  make_distinct(names, "result");
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto& [real, imaginary] = results[i];
    b.set_source(names[i]);
    b.declare_output(names[i], imaginary ? stack(b, {real, imaginary}, -1) : real);
  }
  return without_dead_nodes(b.graph());
}

}  // namespace ferrule::stablehlo
