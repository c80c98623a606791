#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <utility>

#include "graph/builder.hpp"
#include "graph/text.hpp"

namespace ferrule::ir {
namespace {

constexpr int max_nesting = 32;

class Parser {
 public:
  Parser(std::string_view text, const std::function<const Op*(std::string_view)>& op_named)
      : text_(text), op_named_(op_named) {}

  Graph graph() {
    try {
      return graph_until('\0');
    } catch (const ModelError& error) {
      fail("line {}: {}", 1 + std::ranges::count(text_.substr(0, position_), '\n'), error.what());
    }
  }

 private:
  Graph graph_until(char end) {
    if (++depth_ > max_nesting) fail("graphs are nested more than {} deep", max_nesting);
    expect("ferrule");
    if (const Int version = number<Int>(); version != text_version) {
      fail("this is version {} of the text form, and this Ferrule reads version {}", version, text_version);
    }
    Builder builder(string());
    auto outer_values = std::exchange(values_, {});
    while (peek() != end) statement(builder);
    values_ = std::move(outer_values);
    --depth_;
    return builder.graph();
  }

  char peek() {
    position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
    return position_ < text_.size() ? text_[position_] : '\0';
  }

  bool accept(std::string_view token) {
    peek();
    if (!text_.substr(position_).starts_with(token)) return false;
    position_ += token.size();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("expected '{}'", token);
  }

  std::string_view word() {
    peek();
    const std::size_t start = position_;
    const auto is_letter = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    while (position_ < text_.size() && is_letter(text_[position_])) ++position_;
    if (position_ == start) fail("expected a name");
    return text_.substr(start, position_ - start);
  }

  template <class T>
  T number() {
    peek();
    T value{};
    const auto [end, error] = std::from_chars(text_.data() + position_, text_.data() + text_.size(), value);
    if (error != std::errc()) fail("expected a number");
    position_ = end - text_.data();
    return value;
  }

  std::string string() {
    expect("\"");
    std::string value;
    while (position_ < text_.size() && text_[position_] != '"') {
      auto letter = static_cast<unsigned char>(text_[position_++]);
      if (letter == '\\') {
        const std::string_view code = text_.substr(position_, 2);
        if (std::from_chars(code.data(), code.data() + code.size(), letter, 16).ptr != code.data() + 2) {
          fail("a backslash needs two hexadecimal digits");
        }
        position_ += 2;
      }
      value += static_cast<char>(letter);
    }
    expect("\"");
    return value;
  }

  template <class Item>
  auto list_until(std::string_view end, Item item) {
    std::vector<decltype(item())> items;
    while (!accept(end)) {
      if (!items.empty()) expect(",");
      items.push_back(item());
    }
    return items;
  }

  bool at_digit() { return std::isdigit(static_cast<unsigned char>(peek())) != 0; }

  Expr position_in(const Exprs& extents, Expr (*make)(int, Expr)) {
    const int axis = number<int>();
    if (axis < 0 || axis >= std::ssize(extents)) fail("there is no axis or variable {} here", axis);
    return make(axis, extents[axis]);
  }

  Expr derived_size() {
    const auto position = number<std::size_t>();
    if (position >= derived_sizes_.size()) fail("${} is not defined here", position);
    return derived_sizes_[position];
  }

  Expr let_expression() {
    while (accept(fmt::format("${} =", derived_sizes_.size()))) {
      derived_sizes_.push_back(expression(1));
      expect(",");
    }
    const Expr result = expression(1);
    expect(")");
    derived_sizes_.clear();
    return result;
  }

  Expr factor(int depth) {
    if (at_digit()) return number<Int>();
    if (peek() == '"') return sym::symbol(string());
    if (accept("#")) return position_in(domain_, sym::coordinate);
    if (accept("?")) return position_in(variable_extents_, sym::variable);
    if (accept("$")) return derived_size();
    const std::string name(word());
    if (!accept("(")) return sym::symbol(name);
    if (name == "let" && depth == 0) return let_expression();
    static const std::map<std::string, Expr (*)(Expr, Expr)> functions{{"div", sym::floor_div},
                                                                       {"mod", sym::mod},
                                                                       {"min", sym::min},
                                                                       {"max", sym::max},
                                                                       {"broadcast", sym::broadcast}};
    if (!functions.contains(name)) fail("unknown function '{}'", name);
    if (depth == max_nesting) fail("an expression is nested more than {} deep", max_nesting);
    Expr result = expression(depth + 1);
    while (accept(",")) result = functions.at(name)(result, expression(depth + 1));
    expect(")");
    return result;
  }

  Expr expression(int depth = 0) {
    Expr sum = 0;
    for (bool is_first = true;; is_first = false) {
      const bool is_negative = accept("-");
      if (!is_negative && !is_first && !accept("+")) return sum;
      Expr term = factor(depth);
      while (accept("*")) term *= factor(depth);
      sum += is_negative ? -term : term;
    }
  }

  Exprs expressions() {
    expect("[");
    return list_until("]", [&] { return expression(); });
  }

  Tensor tensor(DType dtype) {
    const auto sizes = fixed_sizes(expressions());
    expect("(");
    if (accept("...")) fail("a constant of more than {} elements was left out of this text", max_printed_elements);
    const auto values = list_until(
        ")", [&] { return is_float(dtype) ? Number{.real = number<double>()} : Number{.integer = number<Int>()}; });
    if (!sizes || std::ranges::any_of(*sizes, [](Int size) { return size < 0; }) ||
        sym::product(Exprs(sizes->begin(), sizes->end())) != Int{std::ssize(values)}) {
      fail("a constant's elements do not fill its shape");
    }
    Tensor result(dtype, *sizes);
    for (Int i = 0; i < std::ssize(values); ++i) store_element(dtype, result.data(), i, values[i]);
    return result;
  }

  Attribute attribute() {
    if (peek() == '"') return string();
    if (peek() == '[') return expressions();
    if (accept("{")) {
      const auto inner = std::make_shared<const Graph>(graph_until('}'));
      expect("}");
      return inner;
    }
    if (accept("(")) return list_until(")", [&] { return number<Int>(); });
    if (at_digit() || peek() == '-') return number<Int>();
    if (accept("real(")) {
      const auto value = number<double>();
      expect(")");
      return value;
    }
    const std::string_view name = word();
    if (const auto scalar = scalar_named(name)) return *scalar;
    const auto dtype = dtype_named(name);
    if (!dtype) fail("'{}' is neither a type nor a scalar op", name);
    return peek() == '[' ? Attribute(tensor(*dtype)) : Attribute(*dtype);
  }

  Value value() {
    expect("%");
    const std::string_view name = word();
    if (!values_.contains(name)) fail("%{} is not defined", name);
    return values_.at(name);
  }

  void definition(Builder& builder) {
    const std::string_view name = word();
    expect("=");
    const std::string_view op_name = word();
    const Op* op = op_named_(op_name);
    if (!op) fail("unknown op '{}'", op_name);
    expect("(");
    const Values inputs = list_until(")", [&] { return value(); });
    expect("{");
    const Attributes attributes = list_until("}", [&] {
      const std::string key(word());
      expect("=");
      if (key == "inverse" && !inputs.empty()) domain_ = inputs.front()->shape();
      const Attribute parsed = attribute();
      const auto* list = std::get_if<Exprs>(&parsed);
      if (list && key == "shape") domain_ = *list;
      if (list && key == "extents") variable_extents_ = *list;
      return std::pair(key, parsed);
    });
    domain_.clear();
    variable_extents_.clear();
    expect(":");
    const auto dtype = dtype_named(word());
    const Shape shape = expressions();
    builder.set_source(accept("from") ? string() : "");
    const Value node = builder.add(*op, inputs, attributes);
    if (node->dtype() != dtype || node->shape() != shape) fail("the type of %{} is {}", name, to_string(node->type));
    if (!values_.emplace(name, node).second) fail("%{} is defined twice", name);
  }

  void statement(Builder& builder) {
    if (accept("%")) return definition(builder);
    const std::string_view keyword = word();
    if (keyword == "input") return builder.declare_input(value());
    if (keyword == "output") {
      const std::string name = string();
      return builder.declare_output(name, value());
    }
    if (keyword == "state") {
      const Value current = value();
      builder.declare_state(current);
      return builder.set_next(current, value());
    }
    if (keyword != "require") fail("unknown statement '{}'", keyword);
    const Expr nonnegative = expression();
    const std::string message = string();
    builder.set_source(string());
    builder.require(nonnegative, message);
  }

  std::string_view text_;
  const std::function<const Op*(std::string_view)>& op_named_;
  std::size_t position_ = 0;
  int depth_ = 0;
  std::map<std::string_view, Value> values_;
  Exprs domain_;
  Exprs variable_extents_;
  Exprs derived_sizes_;
};

}  // namespace

Graph parse(std::string_view text, const std::function<const Op*(std::string_view)>& op_named) {
  return Parser(text, op_named).graph();
}

}  // namespace ferrule::ir
