// `ferrule opt`: some passes, or some stages of the pipeline, from a model to text.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "commands.hpp"
#include "ferrule/reflection.hpp"
#include "print.hpp"

namespace ferrule::cli {
namespace {

// In the order of `Level`, after the source. The kinds of code are in the order of `Device::Kind`.
constexpr std::array<std::string_view, 7> stages{"onnx", "hir", "mir", "lir", "llvm", "cuda", "spirv"};
constexpr std::size_t first_code_stage = 4;

/// Reads `from-to-to{name=value name=value}`, and gives the stage that it ends at.
std::size_t apply_pipeline(std::string_view text, std::optional<std::size_t> previous, CompileOptions& options) {
  const std::string_view name = text.substr(0, text.find('{'));
  const auto stage_named = [](std::string_view word) {
    return static_cast<std::size_t>(std::ranges::find(stages, word) - stages.begin());
  };
  const std::size_t joint = std::min(name.find("-to-"), name.size());
  const std::size_t from = stage_named(name.substr(0, joint));
  const std::size_t to = stage_named(name.substr(std::min(joint + 4, name.size())));
  if (from >= to || from >= first_code_stage || to == stages.size() || (name != text && !text.ends_with('}'))) {
    throw UsageError(
        fmt::format("'{}' is no pipeline. Write A-to-B or A-to-B{{option=value ...}}, where B comes after A in: {}",
                    text, fmt::join(stages, ", ")));
  }
  if (previous.value_or(from) != from)
    throw UsageError(fmt::format("'{}' cannot follow a pipeline that ends at {}", name, stages.at(*previous)));
  std::istringstream settings(name == text ? ""
                                           : std::string(text.substr(name.size() + 1, text.size() - name.size() - 2)));
  for (std::string setting; settings >> setting;) {
    const std::size_t equals = setting.find('=');
    std::string option = setting.substr(0, equals);
    std::ranges::replace(option, '-', '_');
    options.set(option, equals == std::string::npos ? "true" : setting.substr(equals + 1));
  }
  return to;
}

std::string run_pipelines(const Call& call, const Names& pipelines) {
  CompileOptions options = call.options;
  std::optional<std::size_t> stage;
  for (const std::string& pipeline : pipelines) stage = apply_pipeline(pipeline, stage, options);
  if (*stage >= first_code_stage && *stage - first_code_stage != static_cast<std::size_t>(options.device().kind)) {
    throw UsageError(
        "a pipeline ends at llvm for --device cpu, at cuda for --device cuda, and at spirv for --device vulkan");
  }
  return inspect(call.model, static_cast<Level>(std::min(*stage, first_code_stage) - 1), options);
}

}  // namespace

void opt_command(const Call& call, const Names& passes, const Names& pipelines) {
  if (passes.empty() == pipelines.empty()) throw UsageError("opt takes either --passes or --pipeline");
  const std::string text =
      passes.empty() ? run_pipelines(call, pipelines) : run_passes(call.model, passes, call.options);
  if (call.json) {
    print_json({{"text", text}});
  } else {
    fmt::print("{}", text);
  }
}

}  // namespace ferrule::cli
