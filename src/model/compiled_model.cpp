#include "model/compiled_model.hpp"

#include <algorithm>
#include <chrono>

#include "builder/access.hpp"
#include "compiler/compiler.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::detail {
namespace {

using Clock = std::chrono::steady_clock;

runtime::FileSystem file_system_for(const std::filesystem::path& path, const Storage& storage) {
  if (storage.file_system) return runtime::FileSystem::of(*storage.file_system);
  return runtime::FileSystem::folder(storage.constants_dir.empty() ? path.parent_path() : storage.constants_dir);
}

}  // namespace

CompiledModel::CompiledModel(const Source& source, const CompileOptions& given, const Progress& progress)
    : options(given) {
  const auto start = Clock::now();
  // Options are checked before the model is read.
  for (const std::string& target : compiler::targets_of(options))
    report = compiler::Compiler(CompileOptions(options).target(target)).report();
  LoadedSource loaded(source, options);
  const auto imported = loaded.import();
  manifest = loaded.manifest(imported);
  if (const auto* graph = std::get_if<ir::Graph>(&imported)) {
    report = only_.emplace(*graph, options, Extras{loaded.special_cases(*graph), loaded.notes, progress}).report;
  } else {
    if (!options.params().empty())
      fail<OptionError>("option 'params' cannot serve a model whose structure depends on its inputs");
    const auto& decided = std::get<onnx::Undecided>(imported);
    report.specialized_on.assign(decided.inputs.begin(), decided.inputs.end());
    report.specialized_on.insert(report.specialized_on.end(), decided.symbols.begin(), decided.symbols.end());
    specializations_.emplace(std::move(loaded), options, decided);
  }
  report.compile_seconds = std::chrono::duration<double>(Clock::now() - start).count();
}

CompiledModel::CompiledModel(const ir::Graph& graph, const CompileOptions& given) : options(given) {
  report = only_.emplace(graph, options).report;
}

CompiledModel::CompiledModel(const std::filesystem::path& path, const CompileOptions& given, const Storage& storage)
    : options(given) {
  const auto start = Clock::now();
  auto [plan, origin] = artifact::load(path, file_system_for(path, storage), options);
  manifest = {infos_of(plan.inputs), infos_of(plan.outputs), infos_of(plan.states)};
  for (const runtime::Param& param : plan.params) manifest.params.push_back(infos_of({param.port}).front());
  manifest.encoding = origin.encoding();
  loaded_from_ = std::move(origin);
  report = only_.emplace(std::move(plan), options).report;
  report.compile_seconds = std::chrono::duration<double>(Clock::now() - start).count();
}

std::vector<Tensor> CompiledModel::run(std::span<const Tensor> inputs, SessionState& state,
                                       const runtime::RunContext& context) const {
  if (only_) return only_->instance().run(inputs, state, context);
  return specializations_->for_inputs(inputs, context.stream)->instance().run(inputs, state, context);
}

std::vector<Tensor> CompiledModel::spared(std::vector<Tensor> inputs) const {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto is_donated = [&](const Names& names) { return std::ranges::count(names, manifest.inputs[i].name) > 0; };
    if (is_donated(options.donated_args()) || is_donated(report.donated_inputs))
      inputs[i] = copy_of(runtime::on_host(inputs[i]));
  }
  return inputs;
}

void CompiledModel::set_param(const std::string& name, const Tensor& value) const {
  if (!only_) fail<InputError>("the model has no param '{}'", name);
  only_->instance().params.set(name, value);
}

void CompiledModel::save(const std::filesystem::path& path, const Storage& storage) const {
  if (loaded_from_) fail<ArtifactError>("a model that was loaded cannot be saved again. Copy its files instead");
  if (!only_) {
    fail<ArtifactError>(
        "the model's structure depends on {}, so it has no one program to save. Fix sizes with dim_binding, or make "
        "those inputs constants",
        fmt::join(report.specialized_on, ", "));
  }
  const runtime::FileSystem constants = file_system_for(path, storage);
  const auto place_of = [](const std::filesystem::path& file) {
    std::error_code ignored;
    return std::filesystem::absolute(file, ignored).lexically_normal();
  };
  if (!storage.file_system && place_of(constants.prefix + options.constants_file()) == place_of(path))
    fail<OptionError>("option 'constants_file' names the artifact itself, {}", path.string());
  artifact::save(only_->plans_to_save(), manifest.encoding, path, constants, options);
}

std::string CompiledModel::metadata() const {
  if (loaded_from_) return loaded_from_->metadata;
  if (only_) return artifact::metadata_of(only_->plans(), manifest.encoding, options);
  runtime::Plan outline{compiler::Compiler(options).backend().target()};
  outline.inputs = specializations_->source.inputs();
  for (const auto& [name, dtype, shape] : manifest.outputs) {
    ir::Port& port = outline.outputs.emplace_back(ir::Port{name, {dtype}});
    for (const Dim& extent : shape) port.type.shape.push_back(Access::expression(extent));
  }
  return artifact::metadata_of({&outline, 1}, manifest.encoding, options);
}

Files CompiledModel::source_files() const {
  if (specializations_) return specializations_->source.files();
  return loaded_from_ ? loaded_from_->files() : Files();
}

}  // namespace ferrule::detail
