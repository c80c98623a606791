#include "compiler/reports.hpp"

namespace ferrule::compiler {

Int nominal(Expr size) {
  return std::max<Int>(sym::evaluate(size, [](const sym::Atom&) { return 1; }), 0);
}

Int bytes_moved(const runtime::Program& program) {
  Int bytes = 0;
  for_each_launch(program.steps, [&](const runtime::Launch& launch) {
    for (const int buffer : launch.buffers) bytes += nominal(program.buffers[buffer].bytes());
  });
  return bytes;
}

std::string describe(const std::vector<MissedFusion>& missed) {
  std::string text = fmt::format("{} missed fusion{}", missed.size(), missed.size() == 1 ? "" : "s");
  for (const auto& [node, reason, hint] : missed) text += fmt::format("\n  {}: {}. Hint: {}", node, reason, hint);
  return text;
}

std::string describe(const FusionReport& fusion) {
  return fmt::format("ferrule: fusion took {} nodes to {}, {} kernels to {}, and {} bytes moved to {}, with {}\n",
                     fusion.nodes_before, fusion.nodes_after, fusion.kernels_before, fusion.kernels_after,
                     fusion.bytes_before, fusion.bytes_after, describe(fusion.missed));
}

std::string describe(const std::vector<DispatchInfo>& dispatch) {
  std::string text;
  for (const char* status : {"native", "decomposed", "missing"}) {
    std::vector<std::string> kinds;
    for (const DispatchInfo& info : dispatch) {
      if (info.status == status) kinds.push_back(fmt::format("{} {}", info.count, info.kind));
    }
    text += fmt::format("ferrule: dispatch {:<11} {}\n", status,
                        kinds.empty() ? "none" : fmt::to_string(fmt::join(kinds, ", ")));
  }
  return text;
}

std::string describe(const std::vector<Finding>& findings) {
  std::string text;
  for (const auto& [node, kind, message] : findings) text += fmt::format("ferrule: {}: {}: {}\n", kind, node, message);
  return text;
}

}  // namespace ferrule::compiler
