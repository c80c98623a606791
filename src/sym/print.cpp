#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "sym/expr.hpp"

namespace ferrule::sym {
namespace {

using Kind = Atom::Kind;

bool is_identifier(const std::string& name) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 && std::ranges::all_of(name, is_word);
}

class Printer {
 public:
  std::string whole_text(const Expr& e) {
    const std::string body = sum_text(e);
    return definitions_.empty() ? body : fmt::format("let({}{})", definitions_, body);
  }

 private:
  std::string sum_text(const Expr& e) {
    std::string text;
    for (const Term& term : e.terms()) {
      const bool is_negative = term.coefficient < 0;
      if (!text.empty()) text += is_negative ? " - " : " + ";
      if (text.empty() && is_negative) text += '-';
      std::vector<std::string> factors;
      const std::string magnitude = std::to_string(term.coefficient).substr(is_negative ? 1 : 0);
      if (magnitude != "1" || term.factors.empty()) factors.push_back(magnitude);
      for (const Atom* factor : term.factors)
        factors.push_back(factor->is_derived_size ? name_of(*factor) : atom_text(*factor));
      text += fmt::format("{}", fmt::join(factors, "*"));
    }
    return text.empty() ? "0" : text;
  }

  std::string name_of(const Atom& derived) {
    if (!names_.contains(&derived)) {
      const std::string definition = atom_text(derived);
      const std::string name = fmt::format("${}", names_.size());
      definitions_ += fmt::format("{} = {}, ", name, definition);
      names_.emplace(&derived, name);
    }
    return names_.at(&derived);
  }

  std::string atom_text(const Atom& atom) {
    const auto call = [&](const char* function) {
      std::vector<std::string> operands;
      for (const Expr& operand : atom.operands) operands.push_back(sum_text(operand));
      return fmt::format("{}({})", function, fmt::join(operands, ", "));
    };
    switch (atom.kind) {
      case Kind::coordinate: return fmt::format("#{}", atom.number);
      case Kind::variable: return fmt::format("?{}", atom.number);
      case Kind::symbol: return is_identifier(atom.name) ? atom.name : sym::quoted(atom.name);
      case Kind::floor_div: return call("div");
      case Kind::mod: return call("mod");
      case Kind::min: return call("min");
      case Kind::max: return call("max");
      case Kind::broadcast: return call("broadcast");
    }
    return "";
  }

  std::map<const Atom*, std::string> names_;
  std::string definitions_;
};

}  // namespace

std::string quoted(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    const bool is_plain = code >= ' ' && code != 127 && letter != '"' && letter != '\\';
    result += is_plain ? std::string(1, letter) : fmt::format("\\{:02x}", code);
  }
  return result + '"';
}

std::string to_string(Expr e) { return Printer().whole_text(e); }

}  // namespace ferrule::sym
