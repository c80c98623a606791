#include "runtime/program.hpp"

#include <algorithm>

namespace ferrule::runtime {

Expr parameter(int number) { return sym::symbol(fmt::format("s{}", number)); }
int parameter_number(const sym::Atom& symbol) { return std::stoi(symbol.name.substr(1)); }

Int evaluate_for(const Expr& e, std::span<const Int> scalars) {
  return sym::evaluate(e, [&](const sym::Atom& symbol) { return scalars[parameter_number(symbol)]; });
}

int buffer_of(const std::vector<Buffer>& buffers, Buffer::Kind kind, int position) {
  const auto is_it = [&](const Buffer& buffer) { return buffer.kind == kind && buffer.position == position; };
  return static_cast<int>(std::ranges::find_if(buffers, is_it) - buffers.begin());
}

void for_each_step(const Steps& steps, const std::function<void(const Step&)>& visit) {
  for (const Step& step : steps) {
    visit(step);
    if (const auto* loop = std::get_if<Loop>(&step.action)) for_each_step(loop->body, visit);
    if (const auto* branch = std::get_if<Branch>(&step.action)) {
      for_each_step(branch->then_steps, visit);
      for_each_step(branch->else_steps, visit);
    }
  }
}

void for_each_launch(const Steps& steps, const std::function<void(const Launch&)>& visit) {
  for_each_step(steps, [&](const Step& step) {
    if (const auto* block = std::get_if<Block>(&step.action)) {
      for (const Launch& launch : block->launches) visit(launch);
    }
  });
}

}  // namespace ferrule::runtime
