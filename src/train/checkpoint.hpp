// A checkpoint is one safetensors file. Its tensors are the store's, and its metadata says where training stands.
#pragma once

#include <filesystem>

#include "runtime/format/files.hpp"
#include "train/loss_scale.hpp"
#include "train/store.hpp"

namespace ferrule::train {

struct Position {
  Int steps = 0;
  Int micro_batches = 0;  ///< Since the start. With the seed, it is all that dropout depends on.
  Int pending = 0;
  double pending_terms = 0;  ///< How many the pending gradients are the sum of.
  std::string notes;
  double pending_scale = 1;  ///< The loss scale that the pending gradients have.
  LossScale loss_scale;
};

/// What a checkpoint must have in common with the trainer that resumes from it, besides its tensors' types.
struct Identity {
  std::string fingerprint;
  std::string optimizer;
};

void write_checkpoint(const std::filesystem::path& path, const Store& store, const Identity& identity,
                      const Position& position);
/// Throws `ArtifactError` before it changes the store.
Position read_checkpoint(const std::filesystem::path& path, const Store& store, const Identity& identity);

/// Makes the folder, and replaces an older file only once `write` has returned.
void write_file(const std::filesystem::path& path, const std::function<void(const runtime::File&)>& write);

}  // namespace ferrule::train
