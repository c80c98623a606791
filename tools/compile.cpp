#include <fmt/format.h>

#include "commands.hpp"
#include "print.hpp"

namespace ferrule::cli {

void compile_command(const Call& call, const std::filesystem::path& output) {
  const Model model = compile(call.model, call.options);
  model.save(output, {call.constants_dir});
  const Json metadata = Json::parse(artifact_metadata(output));
  if (call.json) return print_json(metadata);
  const auto constants = (call.constants_dir.empty() ? output.parent_path() : call.constants_dir) /
                         metadata["constants_file"].get<std::string>();
  for (const std::filesystem::path& file : {output, constants})
    fmt::print("{}: {} bytes\n", file.string(), file_size(file));
}

}  // namespace ferrule::cli
