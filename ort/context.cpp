#include "context.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "files.hpp"

namespace ferrule::ort {
namespace {

namespace fs = std::filesystem;

/// Null if the node lacks it.
const OrtOpAttr* attribute_named(const OrtNode* node, const std::string& name) {
  for (const OrtOpAttr* attribute : attributes_of(node)) {
    if (name_of(attribute) == name) return attribute;
  }
  return nullptr;
}

std::string text_of(const OrtNode* node, const std::string& name) {
  const OrtOpAttr* attribute = attribute_named(node, name);
  return attribute ? bytes_of(attribute, abi::AttributeType::text) : "";
}

fs::path inside(const fs::path& folder, const fs::path& name) {
  if (name.empty() || name.is_absolute() || std::ranges::count(name, "..") > 0) {
    throw ArtifactError("an EPContext node names '" + name.string() + "', which is not inside the model's folder");
  }
  return folder / name;
}

const char* extension_of(const std::string& format) { return format == "NATIVE" ? ".so" : ".bc"; }

fs::path source_beside(const fs::path& artifact) { return artifact.string() + ".source"; }

void save_part(const Model& model, std::string_view source, const fs::path& artifact) {
  // One from an earlier model of this name would give that model's results.
  fs::remove(source_beside(artifact));
  model.save(artifact);
  if (!source.empty()) write_file(source_beside(artifact), source);
}

std::unique_ptr<Part> load_part(const fs::path& artifact, const CompileOptions& options) {
  return std::make_unique<Part>(load(artifact, options), source_beside(artifact), options);
}

// Each file is a line with its quoted name and its size, and then its bytes.
std::string packed(const Model& model, std::string_view source, const std::string& format) {
  const TemporaryFolder folder;
  save_part(model, source, folder.path / (std::string("model") + extension_of(format)));
  std::ostringstream all;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(folder.path)) {
    if (!file.is_regular_file()) continue;
    all << file.path().lexically_relative(folder.path) << ' ' << file.file_size() << '\n'
        << std::ifstream(file.path(), std::ios::binary).rdbuf();
  }
  return std::move(all).str();
}

std::unique_ptr<Part> unpacked(const std::string& bytes, const std::string& format, const CompileOptions& options) {
  const TemporaryFolder folder;
  for (std::string_view rest = bytes; !rest.empty();) {
    const std::size_t line = rest.find('\n') + 1;
    fs::path name;
    std::size_t size = 0;
    if (!(std::istringstream(std::string(rest.substr(0, line))) >> name >> size) || size > rest.size() - line) {
      throw ArtifactError("an EPContext node's embedded artifact is truncated or damaged");
    }
    const fs::path file = inside(folder.path, name);
    fs::create_directories(file.parent_path());
    write_file(file, rest.substr(line, size));
    rest.remove_prefix(line + size);
  }
  return load_part(folder.path / (std::string("model") + extension_of(format)), options);
}

std::vector<const char*> names_of(const Values& values) {
  std::vector<const char*> names;
  for (const OrtValueInfo* value : values) names.push_back(ask<const char*>(abi::GetValueInfoName, value));
  return names;
}

}  // namespace

bool is_our_context(const OrtNode* node) {
  return op_type_of(node) == "EPContext" && text_of(node, "source") == provider_name;
}

OrtNode* save_context(const Model& model, std::string_view source, const OrtGraph* graph, const OrtNode* fused,
                      const CompileOptions& options, const ContextSettings& settings) {
  // The point of a context is to compile nothing at load, so it is NATIVE unless the other format is asked for.
  const std::string format = options.output_mode() == OutputMode::llvm_ir ? "LLVM_IR" : "NATIVE";
  const fs::path beside = settings.model_path.empty() ? fs::path(model_path_of(graph)) : settings.model_path;
  std::string content = beside.stem().string() + "_" + name_of(fused) + extension_of(format);
  if (settings.embeds) {
    content = packed(model, source, format);
  } else if (beside.empty()) {
    throw OptionError("an EPContext model from memory needs ep.context_file_path, or ep.context_embed_mode 1");
  } else {
    save_part(model, source, beside.parent_path() / content);
  }
  if (content.size() > INT32_MAX)
    throw ArtifactError("the artifact is too large to embed. Set ep.context_embed_mode to 0");

  std::vector<OrtOpAttr*> attributes;  // The node takes them over.
  for (const auto& [name, number] :
       {std::pair<const char*, std::int64_t>("main_context", 1), {"embed_mode", settings.embeds}}) {
    attributes.push_back(ask<OrtOpAttr*>(abi::CreateOpAttr, name, &number, 1, abi::AttributeType::integer));
  }
  const std::string partition = name_of(fused);
  for (const auto& [name, text] : {std::pair<const char*, std::string_view>("ep_cache_context", content),
                                   {"source", provider_name},
                                   {"ep_sdk_version", FERRULE_VERSION},
                                   {"partition_name", partition},
                                   {"notes", format}}) {
    const auto size = static_cast<int>(text.size());
    attributes.push_back(ask<OrtOpAttr*>(abi::CreateOpAttr, name, text.data(), size, abi::AttributeType::text));
  }
  const auto inputs = names_of(inputs_of(fused));
  const auto outputs = names_of(outputs_of(fused));
  return ask<OrtNode*>(abi::CreateNode, "EPContext", "com.microsoft", partition.c_str(), inputs.data(), inputs.size(),
                       outputs.data(), outputs.size(), attributes.data(), attributes.size());
}

std::unique_ptr<Part> load_context(const OrtGraph* graph, const OrtNode* node, const CompileOptions& options,
                                   const ContextSettings& settings) {
  const auto content = text_of(node, "ep_cache_context");
  const OrtOpAttr* mode = attribute_named(node, "embed_mode");
  if (!mode || numbers_of<std::int64_t>(mode, abi::AttributeType::integer).at(0) != 0)
    return unpacked(content, text_of(node, "notes"), options);
  const fs::path beside = model_path_of(graph).empty() ? settings.model_path : fs::path(model_path_of(graph));
  if (beside.empty())
    throw OptionError("an EPContext model from memory needs ep.context_file_path, to find " + content);
  return load_part(inside(beside.parent_path(), content), options);
}

}  // namespace ferrule::ort
