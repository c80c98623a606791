#include "train/checkpoint.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <nlohmann/json.hpp>

#include "import/safetensors.hpp"

namespace ferrule::train {
namespace {

using Json = nlohmann::json;

constexpr const char* format_name = "ferrule-checkpoint";
constexpr int format_version = 1;

/// Between optimizer steps, gradients are about to be overwritten.
bool is_kept(const std::string& key, const Position& position) {
  return position.pending > 0 || !key.starts_with("gradient/");
}

std::string checksum_of(const safetensors::File& file) {
  const std::string& text = file.metadata.at("trainer");
  XXH64_hash_t hash = XXH3_64bits(text.data(), text.size());
  for (const auto& [key, tensor] : file.tensors) hash = XXH3_64bits_withSeed(tensor.data(), tensor.bytes(), hash);
  return fmt::format("{:016x}", hash);
}

Position checked_position(safetensors::File& file, const Store& store, const Identity& identity) {
  if (file.metadata["format"] != format_name) fail("it is a safetensors file, but not a checkpoint of a trainer");
  if (file.metadata["version"] != std::to_string(format_version))
    fail("it has format version {}, and this Ferrule reads up to {}. Upgrade Ferrule", file.metadata["version"],
         format_version);
  if (!file.metadata.contains("trainer") || file.metadata["checksum"] != checksum_of(file))
    fail("it is damaged: its checksum is wrong");
  const Json trainer = Json::parse(file.metadata["trainer"]);
  Position position{trainer.at("steps"), trainer.at("micro_batches"), trainer.at("pending"),
                    trainer.at("pending_terms"), trainer.at("notes")};
  if (trainer.contains("loss_scale")) {
    const Json& scale = trainer["loss_scale"];
    position.pending_scale = scale.at("pending");
    position.loss_scale = {scale.at("next"), scale.at("successes")};
  }
  if (trainer.at("optimizer") != identity.optimizer)
    fail("it was trained with {}, and this trainer has {}", trainer.at("optimizer").get<std::string>(),
         identity.optimizer);
  for (const auto& [key, tensor] : file.tensors) {
    if (!store.parts.contains(key)) fail("it is of a different model or optimizer: this trainer has no '{}'", key);
  }
  for (const auto& [key, own] : store.parts) {
    if (!is_kept(key, position)) continue;
    if (!file.tensors.contains(key)) fail("it is of a different model or optimizer: it lacks '{}'", key);
    const Tensor& saved = file.tensors[key];
    if (saved.dtype() != own.dtype() || saved.shape() != own.shape()) {
      fail("it is of a different model: its '{}' is {}{}, not {}{}", key, name_of(saved.dtype()), saved.shape(),
           name_of(own.dtype()), own.shape());
    }
  }
  // Another release may import the same model as another graph.
  if (trainer.at("written_by") == FERRULE_VERSION && trainer.at("fingerprint") != identity.fingerprint)
    fail("it is of a different model: the weights fit, but the graph or its frozen weights differ");
  return position;
}

}  // namespace

void write_file(const std::filesystem::path& path, const std::function<void(const runtime::File&)>& write) {
  const auto file = runtime::File::create(runtime::FileSystem::folder(path.parent_path()), path.filename());
  write(file);
  file.commit();
}

void write_checkpoint(const std::filesystem::path& path, const Store& store, const Identity& identity,
                      const Position& position) {
  const Json scale{{"pending", position.pending_scale},
                   {"next", position.loss_scale.value},
                   {"successes", position.loss_scale.successes}};
  const Json trainer{{"written_by", FERRULE_VERSION},
                     {"fingerprint", identity.fingerprint},
                     {"optimizer", identity.optimizer},
                     {"steps", position.steps},
                     {"micro_batches", position.micro_batches},
                     {"pending", position.pending},
                     {"pending_terms", position.pending_terms},
                     {"notes", position.notes},
                     {"loss_scale", scale}};
  safetensors::File content{{{"format", format_name},
                             {"version", std::to_string(format_version)},
                             {"trainer", trainer.dump(-1, ' ', false, Json::error_handler_t::replace)}}};
  for (const auto& [key, tensor] : store.parts) {
    if (is_kept(key, position)) content.tensors[key] = on_host(tensor);
  }
  content.metadata["checksum"] = checksum_of(content);
  write_file(path, [&](const runtime::File& file) {
    file.write(header_of(content));
    for (const auto& [key, tensor] : content.tensors) file.write(raw_bytes(tensor));
  });
}

Position read_checkpoint(const std::filesystem::path& path, const Store& store, const Identity& identity) {
  safetensors::File file;
  Position position;
  try {
    file = safetensors::read(path);
  } catch (const ModelError& error) {
    throw ArtifactError(error.what());
  }
  try {
    position = checked_position(file, store, identity);
  } catch (const ModelError& error) {
    fail<ArtifactError>("{}: {}", path.string(), error.what());
  } catch (const Json::exception& error) {
    fail<ArtifactError>("{}: it is damaged: {}", path.string(), error.what());
  }
  for (const auto& [key, tensor] : file.tensors) copy_elements(tensor, store.parts.at(key));
  return position;
}

}  // namespace ferrule::train
