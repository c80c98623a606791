#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "commands.hpp"
#include "feeds.hpp"
#include "npy.hpp"
#include "print.hpp"

namespace ferrule::cli {
namespace {

constexpr std::int64_t preview_length = 8;

std::vector<double> first_values(const Tensor& tensor) {
  const Tensor head(tensor.dtype(), {std::min(tensor.size(), preview_length)}, tensor.data(), tensor.owner());
  const Tensor numbers = converted(head, DType::f64);
  return {numbers.values<double>().begin(), numbers.values<double>().end()};
}

/// The outputs that hold the codes of strings, and the strings of the model.
struct StringOutputs {
  explicit StringOutputs(const Manifest& manifest) {
    if (manifest.encoding.empty()) return;
    const Json encoding = Json::parse(manifest.encoding);
    strings = encoding["strings"];
    for (const Json& output : encoding["outputs"]) {
      const std::string name = output["name"];
      if (output["dtype"] == "string") names.insert(name);
      if (output["keys"] == "string") names.insert(name + ":keys");
    }
  }

  /// A code that came from an input, and is none of the model's, stays a number.
  Json decoded(const std::vector<double>& codes) const {
    Json list = Json::array();
    for (const double code : codes) {
      const bool is_known = code >= 0 && code < static_cast<double>(strings.size());
      list.push_back(is_known ? Json(strings[static_cast<std::size_t>(code)]) : Json(code));
    }
    return list;
  }

  std::set<std::string> names;
  std::vector<std::string> strings;
};

/// Output names often hold slashes. Each gets a file of its own, directly in the output folder.
std::string file_name_for(std::string name, std::set<std::string>& taken) {
  const auto is_unsafe = [](unsigned char letter) { return !std::isalnum(letter) && letter != '.' && letter != '-'; };
  std::ranges::replace_if(name, is_unsafe, '_');
  while (!taken.insert(name).second) name += '_';
  return name + ".npy";
}

}  // namespace

void run_command(const Call& call, const InputFlags& inputs, const std::filesystem::path& output_dir) {
  const Model model = call.open();
  const std::vector<Tensor> outputs = model.run(make_feeds(model.manifest(), inputs, call.options));
  if (!output_dir.empty()) std::filesystem::create_directories(output_dir);

  Json results = Json::array();
  std::set<std::string> taken;
  const StringOutputs strings(model.manifest());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = model.manifest().outputs[i].name;
    const Tensor& output = outputs[i];
    const std::vector<double> preview = first_values(output);
    Json result{{"name", name}, {"dtype", name_of(output.dtype())}, {"shape", output.shape()}, {"preview", preview}};
    std::string line = fmt::format("{}: {} = [{:.6g}{}]", name, type_text(output), fmt::join(preview, ", "),
                                   output.size() > preview_length ? ", ..." : "");
    if (strings.names.contains(name)) {
      result["strings"] = strings.decoded(preview);
      line += ", the codes of " + result["strings"].dump();
    }
    if (!output_dir.empty()) {
      const std::filesystem::path file = output_dir / file_name_for(name, taken);
      write_npy(file, output);
      result["file"] = file.string();
      line += " -> " + file.string();
    }
    results.push_back(result);
    if (!call.json) fmt::print("{}\n", line);
  }
  if (call.json) print_json({{"outputs", results}});
}

}  // namespace ferrule::cli
