#include <fmt/format.h>

#include <fstream>
#include <map>

#include "commands.hpp"
#include "feeds.hpp"
#include "ferrule/error.hpp"
#include "ferrule/reflection.hpp"
#include "print.hpp"

namespace ferrule::cli {
namespace {

void write_page(const Call& call, const InputFlags& inputs, const InspectFlags& flags) {
  // The page shows one set of sizes, so it is about the program for just those.
  CompileOptions options = call.options;
  DimBinding sizes = options.dim_binding();
  const Manifest manifest = manifest_of(call.model, options);
  const bool has_inputs = flags.profile || !inputs.dims.empty() || !inputs.files.empty();
  const Feeds feeds = has_inputs ? make_feeds(manifest, inputs, options) : Feeds();
  sizes.merge(sizes_in(feeds, manifest));
  options.dim_binding(sizes);
  const std::vector<KernelProfile> profile =
      flags.profile ? compile(call.model, options).profile(feeds) : std::vector<KernelProfile>();
  const std::string page = inspect_html(call.model, options, profile);
  if (!(std::ofstream(flags.html) << page << std::flush)) throw Error("cannot write " + flags.html);
}

Json reflection_of(const Call& call, const InspectFlags& flags) {
  if (flags.level == "mir") return Json::parse(to_json(reflect_mir(call.model, call.options)));
  if (flags.level == "hir") {
    Json hir = Json::parse(to_json(reflect_hir(call.model, call.options)));
    if (call.options.block_specialization() != BlockSpecialization::standard)
      hir["specialization"] = Json::parse(to_json(probe_specialization(call.model, call.options)));
    return hir;
  }
  if (flags.level != "lir") return Json::object();
  const Component component = reflect_component(call.model, "", call.options);
  const LirReflection general =
      reflect_lir(call.model, CompileOptions(call.options).dim_binding({}).param_bindings({}).quant_param_bindings({}));
  Json lir = Json::parse(to_json(component.layout));
  lir["cache_key"] = component.cache_key;
  lir["difference_from_template"] = Json::parse(to_json(manifest_difference(general, component.layout)));
  return lir;
}

}  // namespace

void inspect_command(const Call& call, const InputFlags& inputs, const InspectFlags& flags) {
  if (!flags.html.empty()) return write_page(call, inputs, flags);
  if (!inputs.dims.empty() || !inputs.files.empty())
    throw UsageError("inputs and --dim are for --html. To fix sizes, use --dim-binding");
  if (call.names_artifact()) {
    if (flags.level != InspectFlags().level)
      throw UsageError("an artifact has only its metadata to show, not a --level");
    return print_json(Json::parse(artifact_metadata(call.model)));
  }
  const std::map<std::string, Level> levels{
      {"hir", Level::hir}, {"mir", Level::mir}, {"lir", Level::lir}, {"code", Level::code}};
  const std::string text = inspect(call.model, levels.at(flags.level), call.options);
  if (!call.json) return fmt::print("{}", text);
  Json result{{"level", flags.level}};
  result.update(reflection_of(call, flags));
  result["text"] = text;
  print_json(result);
}

}  // namespace ferrule::cli
