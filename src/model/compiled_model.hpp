#pragma once

#include "artifact/storage.hpp"
#include "model/specializations.hpp"

namespace ferrule::detail {

class SessionState : public runtime::SessionState {};

/// What every session of a model shares.
class CompiledModel {
 public:
  CompiledModel(const Source& source, const CompileOptions& options, const Progress& progress = {});
  /// For a graph that has been imported with these options.
  CompiledModel(const ir::Graph& graph, const CompileOptions& options);
  /// Loads an artifact.
  CompiledModel(const std::filesystem::path& path, const CompileOptions& options, const Storage& storage);

  std::vector<Tensor> run(std::span<const Tensor> inputs, SessionState& state,
                          const runtime::RunContext& context) const;
  /// The inputs, with copies in place of those that a run would overwrite.
  std::vector<Tensor> spared(std::vector<Tensor> inputs) const;
  void set_param(const std::string& name, const Tensor& value) const;
  void save(const std::filesystem::path& path, const Storage& storage) const;
  std::string metadata() const;
  Files source_files() const;

  const CompileOptions options;
  Manifest manifest;
  Report report;

 private:
  // It has one of these two.
  std::optional<CompiledGraph> only_;
  mutable std::optional<Specializations> specializations_;

  std::optional<artifact::Origin> loaded_from_;
};

}  // namespace ferrule::detail
