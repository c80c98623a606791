// The commands that run no model.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "commands.hpp"
#include "ferrule/devices.hpp"
#include "print.hpp"

namespace ferrule::cli {

void options_command(const Call& call) {
  const Json values = Json::parse(call.options.to_json());
  Json rows = Json::array();
  for (const OptionInfo& option : CompileOptions::table()) {
    const Json& value = values.at(option.name);
    rows.push_back({{"name", option.name},
                    {"type", option.type},
                    {"default", option.default_text},
                    {"value", value},
                    {"aliases", option.aliases},
                    {"in_cache_key", option.is_in_cache_key},
                    {"variable", option.variable},
                    {"help", option.help}});
    if (call.json) continue;
    fmt::print("{} = {}\n    {}\n    type: {}; default: {}; variable: {}{}{}\n", option.name, value.dump(), option.help,
               option.type, option.default_text.empty() ? "none" : option.default_text, option.variable,
               option.aliases.empty() ? "" : "; alias: ", fmt::join(option.aliases, ", "));
  }
  if (call.json) print_json(rows);
}

void devices_command(const Call& call) {
  Json rows = Json::array();
  for (const auto& [device, name, target, free_bytes, obstacle] : devices()) {
    rows.push_back(
        {{"device", device}, {"name", name}, {"target", target}, {"free_bytes", free_bytes}, {"obstacle", obstacle}});
    if (call.json) continue;
    const std::string state =
        obstacle.empty() ? fmt::format("target {}; {:.1f} GB free", target, static_cast<double>(free_bytes) / 1e9)
                         : "unusable: " + obstacle;
    fmt::print("{:<9} {}{}{}\n", device, name, name.empty() ? "" : "; ", state);
  }
  if (call.json) print_json(rows);
}

void cache_stats_command(const Call& call) {
  const std::string& directory = call.options.cache_dir();
  const std::size_t entries = cache_stats(call.options).entries;
  if (call.json) {
    print_json({{"cache_dir", directory}, {"entries", entries}});
  } else if (directory.empty()) {
    fmt::print("the cache is off\n");
  } else {
    fmt::print("{} entries in {}\n", entries, directory);
  }
}

void cache_clear_command(const Call& call) {
  clear_cache(call.options);
  cache_stats_command(call);
}

}  // namespace ferrule::cli
