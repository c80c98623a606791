#include "artifact/storage.hpp"

#include <nlohmann/json.hpp>

#include "artifact/version1.hpp"
#include "base/memory.hpp"
#include "codegen/cpu/backend.hpp"
#include "codegen/cpu/function.hpp"
#include "codegen/cpu/llvm/bitcode.hpp"
#include "codegen/cpu/llvm/linker.hpp"
#include "codegen/cpu/llvm/toolchain.hpp"
#include "runtime/cores.hpp"
#include "runtime/format/checksum.hpp"
#include "runtime/format/constants.hpp"
#include "runtime/format/library.hpp"
#include "runtime/instance.hpp"

namespace ferrule::artifact {
namespace {

using Json = nlohmann::ordered_json;
using namespace runtime;

Json to_json(const std::vector<ir::Port>& ports) {
  Json list = Json::array();
  for (const auto& [name, type, sizes] : ports) {
    Json shape = Json::array();
    for (const Expr& extent : type.shape)
      shape.push_back(extent.constant() ? Json(*extent.constant()) : Json(to_string(extent)));
    list.push_back({{"name", name}, {"dtype", name_of(type.dtype)}, {"shape", shape}});
  }
  return list;
}

bool is_native(const std::filesystem::path& path, OutputMode mode) {
  for (const char* ending : {".onnx", ".mlir", ".gguf", ".safetensors"}) {
    if (path.extension() == ending)
      fail<ArtifactError>("{} is the name of a model. End that of an artifact in .so or .bc", path.string());
  }
  const bool is_library = path.extension() == ".so";
  if (mode == OutputMode::automatic) return is_library;
  if (path.extension() == (mode == OutputMode::native ? ".bc" : ".so")) {
    fail<OptionError>("option 'output_mode' is {}, which does not go with the name {}",
                      is_library ? "LLVM_IR" : "NATIVE", path.filename().string());
  }
  return mode == OutputMode::native;
}

/// Numbers the plan's distinct CPU functions from `first`, and gives their texts under their new names.
std::vector<std::string> number_functions(Plan& plan, std::size_t first) {
  std::map<std::string, int> numbers;
  std::vector<std::string> texts;
  const std::string old_name = fmt::format("@{}(", cpu::Function::name);
  cpu::for_each_function(plan, [&](cpu::KernelCode& code) {
    const auto [entry, is_new] = numbers.emplace(code.llvm_ir, first + texts.size());
    code.number = entry->second;
    if (!is_new) return;
    std::string& text = texts.emplace_back(code.llvm_ir);
    text.replace(text.find(old_name), old_name.size(), fmt::format("@{}(", cpu::function_name(code.number)));
  });
  return texts;
}

/// That of the artifact at this path. Nothing if none there can be read.
std::optional<ConstantsLink> link_in(const std::filesystem::path& path) {
  try {
    return read_package(path).constants;
  } catch (const ArtifactError&) {
    return std::nullopt;
  }
}

/// After a save that was killed, an artifact's constants may still have their staged name, which the next one needs.
void finish_interrupted_save(const ConstantsLink& link, const FileSystem& system) {
  if (constants_id(system, staged_name(link.name)) == link.id) rename(system, staged_name(link.name), link.name);
}

/// A file is replaced only if it is that of the artifact being replaced.
std::string name_for_constants(std::uint64_t id, const ConstantsLink& replaced, const std::filesystem::path& path,
                               const FileSystem& system, const CompileOptions& options) {
  const auto is_free = [&](const std::string& name) {
    const auto found = constants_id(system, name);
    return !found || *found == id || *found == replaced.id;
  };
  const std::string& wanted = options.constants_file();
  if (is_free(wanted)) return wanted;
  if (wanted != CompileOptions().constants_file()) {
    fail<ArtifactError>(
        "{}{} is not the constants file of {}. Remove it, or give the option 'constants_file' another name",
        system.prefix, wanted, path.string());
  }
  return !replaced.name.empty() && is_free(replaced.name) ? replaced.name : fmt::format("constants-{:016x}.bin", id);
}

template <class Action>
auto naming(const std::filesystem::path& path, Action action) {
  try {
    return action();
  } catch (const ArtifactError& error) {
    fail<ArtifactError>("{}: {}", path.string(), error.what());
  } catch (const ModelError& error) {
    fail<ArtifactError>("{}", error.what());
  }
}

Package package_in(std::string_view file) {
  const auto parts = cpu::parts_of_bitcode(file);
  const auto [version, content] = open_envelope(parts ? parts->package : package_in_library(file).value_or(""));
  Package package = version == 1 ? read_version1(content) : decode(content);
  if (!parts) check_library(file);
  if (parts && hash_of(parts->bitcode) != package.bitcode_hash)
    fail<ArtifactError>("it is damaged: its code does not match its checksum");
  return package;
}

void load_functions(Plan& plan, const Package& package, std::string_view file, const CompileOptions& options) {
  std::map<int, runtime::KernelFunction> functions;
  cpu::for_each_function(plan, [&](const cpu::KernelCode& code) { functions[code.number] = nullptr; });
  std::vector<int> numbers;
  for (const auto& entry : functions) numbers.push_back(entry.first);
  const auto parts = cpu::parts_of_bitcode(file);
  const auto compiled = parts ? cpu::compile_all(cpu::functions_in(parts->bitcode, numbers),
                                                 cpu::target_of(plan.target.processor), options)
                              : std::vector<std::string>();
  const auto library = std::make_shared<cpu::Library>();
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    void* address = library->load(parts ? compiled[i] : package.objects.at(numbers[i]), cpu::function_name(numbers[i]));
    functions[numbers[i]] = reinterpret_cast<runtime::KernelFunction>(address);
  }
  cpu::for_each_function(plan, [&](cpu::KernelCode& code) {
    code.function = functions.at(code.number);
    code.library = library;
  });
}

std::pair<Plan, Origin> load_from(const std::string& file, const std::filesystem::path& path,
                                  const FileSystem& constants, const CompileOptions& options) {
  Package package = package_in(file);
  if (const Device::Kind made_for = package.plans.at(0).target.device;
      options.device() != Device() && options.device().kind != made_for) {
    fail<OptionError>("option 'device' is {}, and {} was compiled for {}", name_of(options.device().kind),
                      path.string(), made_for == Device::Kind::cpu ? "the CPU" : name_of(made_for));
  }
  Plan plan = std::move(package.plans[choose_plan(package.plans, options.device().index)]);
  const File weights = attach_constants(plan, package.constants, constants,
                                        options.threads() > 0 ? options.threads() : allowed_threads());
  load_functions(plan, package, file, options);
  return {std::move(plan), Origin{package.metadata, path.filename(), file, package.constants.name,
                                  constants.is_folder ? std::optional(weights) : std::nullopt}};
}

}  // namespace

bool looks_like_artifact(std::string_view file) { return cpu::parts_of_bitcode(file) || package_in_library(file); }

std::string metadata_of(std::span<const Plan> plans, const std::string& encoding, const CompileOptions& options,
                        std::string_view format, const std::string& constants_file) {
  const Plan& first = plans.front();
  Json targets = Json::array();
  for (const Plan& plan : plans) {
    targets.push_back({{"name", plan.target.name},
                       {"architecture", plan.target.processor.architecture},
                       {"cpu_features", plan.target.processor.features}});
  }
  std::vector<ir::Port> params;
  for (const runtime::Param& param : first.params) params.push_back(param.port);
  // Only what shaped the code. Bound params are weights, and are in the constants file.
  Json settings = Json::object();
  for (const OptionInfo& row : CompileOptions::table()) {
    if (row.is_in_cache_key && !row.name.ends_with("param_bindings"))
      settings[row.name] = Json::parse(options.to_json(row.name));
  }
  const auto or_null = [](std::string_view text) { return text.empty() ? Json() : Json(text); };
  const Json metadata{{"format", or_null(format)},
                      {"format_version", format_version},
                      {"constants_file", or_null(constants_file)},
                      {"device", name_of(first.target.device)},
                      {"targets", targets},
                      {"inputs", to_json(first.inputs)},
                      {"outputs", to_json(first.outputs)},
                      {"states", to_json(first.states)},
                      {"params", to_json(params)},
                      {"encoding", encoding.empty() ? Json() : Json::parse(encoding)},
                      {"notes", first.notes},
                      {"options", settings}};
  return metadata.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void save(std::vector<Plan> plans, const std::string& encoding, const std::filesystem::path& path,
          const FileSystem& constants, const CompileOptions& options) {
  const bool makes_library = is_native(path, options.output_mode());
  ConstantsLayout layout = lay_out_constants(plans, path.filename());
  const std::shared_ptr<void> only_saver = lock_folder(path.parent_path());
  const std::optional<ConstantsLink> replaced = link_in(path);
  if (replaced) finish_interrupted_save(*replaced, constants);
  layout.link.name = name_for_constants(layout.link.id, replaced.value_or(layout.link), path, constants, options);
  const std::string architecture = plans.front().target.processor.architecture;

  Package package{metadata_of(plans, encoding, options, makes_library ? "NATIVE" : "LLVM_IR", layout.link.name),
                  layout.link};
  std::vector<std::string> functions;
  for (Plan& plan : plans) {
    for_each_program(plan, [&](Program& program) { codegen::prepare_to_save(program, options); });
    plan.target.is_portable = true;
    const std::vector<std::string> texts = number_functions(plan, functions.size());
    functions = ir::joined(std::move(functions), texts);
    if (makes_library)
      package.objects = ir::joined(std::move(package.objects),
                                   cpu::compile_all(texts, cpu::target_of(plan.target.processor), options));
  }
  package.plans = std::move(plans);
  const std::string bitcode = makes_library ? "" : cpu::to_bitcode(architecture, functions, package.metadata);
  package.bitcode_hash = hash_of(bitcode);

  const File artifact = File::create(FileSystem::folder(path.parent_path()), path.filename());
  artifact.write(makes_library ? cpu::link_artifact(architecture, package.objects, encode(package), package.metadata)
                               : cpu::with_package(bitcode, encode(package)));
  const std::string& name = layout.link.name;
  // Staging also replaces what a killed save may have left under that name.
  const bool is_staged = constants_id(constants, name).value_or(layout.link.id) != layout.link.id ||
                         constants_id(constants, staged_name(name)).value_or(0) != 0;
  const File weights = File::create(constants, is_staged ? staged_name(name) : name);
  write_constants(layout, weights);
  weights.commit();
  artifact.commit();
  if (is_staged) rename(constants, staged_name(name), name);
}

Package read_package(const std::filesystem::path& path) {
  return naming(path, [&] { return package_in(map_file(path).text()); });
}

Files Origin::files() const {
  if (!constants) fail<ArtifactError>("the constants of {} are not in a folder, so they are not kept", artifact_name);
  std::string weights(constants->size(), '\0');
  constants->read(0, weights.data(), weights.size());
  constants->check_unchanged();
  return {{artifact_name, artifact}, {constants_name, std::move(weights)}};
}

std::string Origin::encoding() const {
  const Json found = Json::parse(metadata).value("encoding", Json());
  return found.is_null() ? "" : found.dump();
}

std::pair<Plan, Origin> load(const std::filesystem::path& path, const FileSystem& constants,
                             const CompileOptions& options) {
  return naming(path, [&] {
    std::string file(map_file(path).text());
    while (true) {
      try {
        return load_from(file, path, constants, options);
      } catch (const ArtifactError&) {
        // Another process may have saved a new artifact, with new constants, since this one was read.
        const Bytes now = map_file(path);
        if (now.text() == file) throw;
        file = now.text();
      }
    }
  });
}

}  // namespace ferrule::artifact
