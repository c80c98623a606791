#include <fmt/format.h>

#include <algorithm>

#include "commands.hpp"
#include "print.hpp"

namespace ferrule::cli {

Model Call::open() const {
  if (!names_artifact()) {
    if (!constants_dir.empty()) throw UsageError("--constants-dir is for an artifact, whose name ends in .so or .bc");
    return compile(model, options);
  }
  Model loaded = load(model, options, {constants_dir});
  const Names of_the_machine{
      "device", "effort", "opt_level", "disable_device_graph", "autotune_level", "exhaustive_tiling_search"};
  const Json compiled_in = Json::parse(loaded.metadata()).at("options");
  for (const std::string& name : flagged) {
    if (!compiled_in.contains(name) || std::ranges::count(of_the_machine, name) > 0) continue;
    if (compiled_in[name] != Json::parse(options.to_json(name))) {
      throw UsageError(fmt::format("option '{}' cannot be changed: {} was compiled with {}", name, model.string(),
                                   compiled_in[name].dump()));
    }
  }
  return loaded;
}

}  // namespace ferrule::cli
