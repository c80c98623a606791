#include "kernel/program.hpp"

#include <array>

#include "kernel/region.hpp"

namespace ferrule::lir {

std::string to_string(const Program& program) {
  std::string text;
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    text += fmt::format("kernel {}: {}", i, to_string(program.kernels[i]));
    if (const auto& region = program.kernels[i].region)
      text += fmt::format("  region {}\n", fmt::join(words_of(*region), " "));
  }
  for (std::size_t i = 0; i < program.buffers.size(); ++i) {
    const auto& [kind, position, dtype, elements] = program.buffers[i];
    constexpr std::array kinds{"input", "output", "state", "constant", "temporary"};
    text +=
        fmt::format("buffer {}: {}[{}] {}{}\n", i, name_of(dtype), elements, kinds.at(static_cast<std::size_t>(kind)),
                    kind == Buffer::Kind::temporary ? "" : fmt::format(" {}", position));
  }
  for (const Step& step : program.steps) {
    std::vector<std::string> sources;
    for (const std::string& source : step.sources) sources.push_back(sym::quoted(source));
    text += fmt::format("run kernel {} on buffers {} with sizes {} for {}\n", step.kernel, step.buffers, step.sizes,
                        fmt::join(sources, ", "));
  }
  return text;
}

}  // namespace ferrule::lir
