#pragma once

#include "api/source.hpp"
#include "api/variant.hpp"
#include "artifact/files.hpp"

namespace ferrule::detail {

class SessionState : public artifact::SessionState {};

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

  const CompileOptions options;
  Manifest manifest;
  Report report;

 private:
  std::shared_ptr<const Variant> variant_for(std::span<const Tensor> inputs, void* stream) const;

  std::optional<Variant> only_;
  std::optional<std::string> loaded_metadata_;

  // For a model whose structure depends on its inputs.
  std::optional<LoadedSource> source_;
  mutable std::mutex mutex_;
  mutable onnx::Undecided decided_;
  mutable std::map<std::pair<std::size_t, std::string>, std::shared_ptr<const Variant>> variants_;
};

}  // namespace ferrule::detail
