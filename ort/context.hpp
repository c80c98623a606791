// EPContext nodes: a compiled part of a model, as an artifact beside the ONNX file or inside it.
#pragma once

#include "part.hpp"

namespace ferrule::ort {

constexpr const char* provider_name = "FerruleExecutionProvider";

struct ContextSettings {
  bool is_enabled = false;
  bool embeds = false;
  std::filesystem::path model_path;  ///< Of the ONNX file with the nodes, where the session names one.
};

bool is_our_context(const OrtNode* node);

/// Saves the model, with its source unless that is empty, and gives the node that stands for `fused`.
OrtNode* save_context(const Model& model, std::string_view source, const OrtGraph* graph, const OrtNode* fused,
                      const CompileOptions& options, const ContextSettings& settings);
std::unique_ptr<Part> load_context(const OrtGraph* graph, const OrtNode* node, const CompileOptions& options,
                                   const ContextSettings& settings);

}  // namespace ferrule::ort
