// LIR as text.
#include <array>

#include "kernel/lower.hpp"
#include "kernel/region.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

std::string text_of(const Access& access) {
  return fmt::format("@{}[{}]{}", access.buffer, access.offset,
                     access.guards.empty() ? "" : fmt::format(" if {} >= 0", fmt::join(access.guards, ", ")));
}

std::string text_of(const Instruction& instruction) {
  const std::string number = is_float(instruction.dtype) ? fmt::to_string(instruction.number.real)
                                                         : fmt::to_string(instruction.number.integer);
  const std::string operands =
      instruction.operands.empty() ? "" : fmt::format(" %{}", fmt::join(instruction.operands, " %"));
  const std::string_view op = info_of(instruction.op).name;
  switch (instruction.kind) {
    case Kind::constant: return number;
    case Kind::index: return fmt::format("index {}", instruction.access.offset);
    case Kind::load:
      return text_of(instruction.access) + (instruction.access.guards.empty() ? "" : " else " + number) +
             (operands.empty() ? "" : " after" + operands);
    case Kind::scalar: return fmt::format("{}{}", op, operands);
    case Kind::check:
      if (instruction.site == no_site) return fmt::format("known{} below {}", operands, instruction.access.offset);
      return fmt::format("check{} below {} site {}", operands, instruction.access.offset, instruction.site);
    case Kind::reduce:
      if (const Int usual = instruction.number.integer)
        return fmt::format("reduce {}{} of about {}", op, operands, usual);
      return fmt::format("reduce {}{}{}", op, operands, instruction.pair == 0 ? "" : " as a product");
    case Kind::scan: return fmt::format("scan {}{}", op, operands);
    case Kind::product:
      return "product" + (instruction.pair == 0 ? "" : fmt::format(" {}", instruction.pair)) + operands;
    case Kind::score: return instruction.pair == 0 ? "score" : "second score";
  }
  return "";
}

std::string text_of(const Body& body, std::string_view indent) {
  std::string text;
  for (std::size_t id = 0; id < body.size(); ++id)
    text += fmt::format("{}%{}: {} = {}\n", indent, id, name_of(body[id].dtype), text_of(body[id]));
  return text;
}

std::string line_for(std::string_view name, const Access& access) {
  return fmt::format("  {} {}\n", name, text_of(access));
}

std::string head_of(const Elementwise&) { return ""; }
std::string head_of(const Row&) { return ""; }

std::string head_of(const Product& product) {
  std::string text;
  if (product.blocks)
    text += fmt::format("  weights {}{}\n", product.blocks->format.name, product.rounds_rows ? ", rows rounded" : "");
  if (product.rhs_depth_is_outer) text += product.lhs_depth_is_outer ? "  depth is outer\n" : "  rhs depth is outer\n";
  if (product.is_unpacked) text += "  rhs is unpacked\n";
  text += product.prologue ? fmt::format("  lhs {} from %{} of\n{}", name_of(product.element), product.prologue->value,
                                         text_of(product.prologue->body, "    "))
                           : line_for("lhs", product.lhs);
  if (product.runs) text += line_for(fmt::format("{} runs from", product.runs->count), product.runs->starts);
  if (product.rhs_scales) text += line_for("rhs scales", *product.rhs_scales);
  return text + line_for(product.has_experts ? "experts" : "rhs", product.rhs);
}

std::string head_of(const Attention& attention) {
  constexpr std::array zeroings{"", "  zero masked rows\n", "  zero NaN rows\n"};
  constexpr std::array weighings{"", "  weights as given\n", "  statistics\n"};
  std::string text = zeroings.at(static_cast<std::size_t>(attention.zeroing));
  text += weighings.at(static_cast<std::size_t>(attention.weighing));
  const auto lines_for = [](std::string_view name, const Attention::Operand& operand) {
    return line_for(name, operand.access) + (operand.scales ? line_for("times", *operand.scales) : "");
  };
  for (const auto& [queries, keys] : attention.scores) text += lines_for("queries", queries) + lines_for("keys", keys);
  return text + lines_for("values", attention.values);
}

std::string head_of(const Winograd& winograd) {
  return line_for("tiles", winograd.tiles) + line_for("transformed kernels", winograd.transformed_kernels) +
         line_for("plain kernels", winograd.plain_kernels);
}

std::string head_of(const Algorithm& algorithm) {
  constexpr std::array layouts{"", ", into columns", ", summed power"};
  return fmt::format("  {}{}{}\n", algorithm.op->name, algorithm.is_inverse ? ", inverse" : "",
                     layouts.at(static_cast<std::size_t>(algorithm.layout)));
}

std::string head_of(const Recurrence& recurrence) {
  return line_for("weights", recurrence.weights) +
         line_for(fmt::format("store {} is exchanged in", recurrence.fed_back), recurrence.exchange);
}

std::string text_of(const runtime::Operand& operand) {
  return fmt::format("buffer {} {}", operand.buffer, operand.shape);
}

std::string text_of(const runtime::ScalarOperand& scalar) {
  return scalar.buffer == runtime::no_buffer ? to_string(scalar.value) : fmt::format("buffer {}", scalar.buffer);
}

class StepPrinter {
 public:
  void print(const runtime::Steps& steps) {
    for (const runtime::Step& step : steps) std::visit(*this, step.action);
  }

  void operator()(const runtime::Block& block) {
    for (const runtime::Launch& launch : block.launches) {
      std::vector<std::string> sources;
      for (const std::string& source : launch.sources) sources.push_back(sym::quoted(source));
      line("run kernel {} on buffers {} with sizes {} for {}", launch.kernel, launch.buffers, launch.scalars,
           fmt::join(sources, ", "));
    }
  }

  void operator()(const runtime::Copy& copy) { line("copy {} to {}", text_of(copy.from), text_of(copy.to)); }

  void operator()(const runtime::Call& call) {
    std::vector<std::string> operands;
    for (const runtime::Operand& operand : call.operands) operands.push_back(text_of(operand));
    line("call {} on {} into {} for {}", call.function, fmt::join(operands, ", "), text_of(call.result),
         sym::quoted(call.source));
  }

  void operator()(const runtime::Branch& branch) {
    line("if {} for {}", text_of(branch.condition), sym::quoted(branch.source));
    print_inside(branch.then_steps);
    line("else");
    print_inside(branch.else_steps);
  }

  void operator()(const runtime::Loop& loop) {
    line("loop {} times{} for {}", text_of(loop.trips),
         loop.starts.is_always_true() ? "" : " if " + text_of(loop.starts), sym::quoted(loop.source));
    if (loop.iteration != runtime::no_buffer) line("  count in buffer {}", loop.iteration);
    print_inside(loop.body);
    for (const auto& [current, next] : loop.carried) {
      if (current.buffer != next.buffer) line("  carry {} to {}", text_of(next), text_of(current));
    }
    for (const auto& [piece, stack] : loop.collected) line("  collect {} in {}", text_of(piece), text_of(stack));
    if (!loop.continues.is_always_true()) line("  continue if {}", text_of(loop.continues));
  }

  std::string text;

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text += std::string(indent_, ' ') + fmt::format(format, std::forward<Args>(args)...) + '\n';
  }

  void print_inside(const runtime::Steps& steps) {
    indent_ += 2;
    print(steps);
    indent_ -= 2;
  }

  std::size_t indent_ = 0;
};

}  // namespace

std::string to_string(const Kernel& kernel) {
  std::vector<std::string> types;
  for (std::size_t i = 0; i < kernel.buffers.size(); ++i) {
    const Int bytes = kernel.constant_bytes[i];
    types.push_back(fmt::format("{}{}", name_of(kernel.buffers[i]), bytes > 0 ? fmt::format(" const {}", bytes) : ""));
  }
  std::string text = fmt::format("{} [{} | {}] ({})\n", kind_name(kernel), fmt::join(kernel.outer_extents(), ", "),
                                 fmt::join(kernel.inner_extents(), ", "), fmt::join(types, ", "));
  text += std::visit([](const auto& kind) { return head_of(kind); }, kernel.kind) + text_of(kernel.body, "  ");
  for (const auto& [access, value, condition, combine] : kernel.stores) {
    text += fmt::format("  {} {}= %{}{}\n", text_of(access), combine ? info_of(*combine).name : "", value,
                        condition ? fmt::format(" if %{}", *condition) : "");
  }
  return text;
}

std::string to_string(const Lowered& lowered) {
  std::string text;
  for (std::size_t i = 0; const Kernel& kernel : lowered.kernels) {
    text += fmt::format("kernel {}: {}", i++, to_string(kernel));
    if (kernel.region) text += fmt::format("  region {}\n", fmt::join(words_of(*kernel.region), " "));
  }
  for (std::size_t i = 0; const Buffer& buffer : lowered.program.buffers) {
    constexpr std::array kinds{"input", "output", "state", "constant", "temporary"};
    text += fmt::format("buffer {}: {}[{}] {}{}{}\n", i++, name_of(buffer.dtype), buffer.elements,
                        kinds.at(static_cast<std::size_t>(buffer.kind)),
                        buffer.kind == Buffer::Kind::temporary ? "" : fmt::format(" {}", buffer.position),
                        buffer.is_late ? ", late" : "");
  }
  StepPrinter printer;
  printer.print(lowered.program.steps);
  return text + printer.text;
}

}  // namespace ferrule::lir
