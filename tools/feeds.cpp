#include "feeds.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <random>
#include <set>

#include "ferrule/error.hpp"
#include "ferrule/ops.hpp"
#include "npy.hpp"

namespace ferrule::cli {
namespace {

std::set<std::string> symbols_of(const Manifest& manifest) {
  std::set<std::string> names;
  for (const TensorInfo& input : manifest.inputs) {
    for (const Dim& dim : input.shape) {
      for (const std::string& name : dim.symbols()) names.insert(name);
    }
  }
  return names;
}

/// The sizes that `--dim` gives, on top of those that the model was compiled with.
DimBinding parse_dims(const std::vector<std::string>& flags, const Manifest& manifest, DimBinding sizes) {
  const std::set<std::string> symbols = symbols_of(manifest);
  for (const std::string& flag : flags) {
    const std::size_t equals = flag.rfind('=');
    const char* last = flag.data() + flag.size();
    std::int64_t size = 0;
    const auto [end, error] = std::from_chars(flag.data() + (equals + 1), last, size);
    if (equals == std::string::npos || error != std::errc() || end != last || size < 0) {
      throw UsageError(fmt::format("--dim takes SYMBOL=SIZE with a size of 0 or more, not '{}'", flag));
    }
    const std::string name = flag.substr(0, equals);
    if (!symbols.contains(name) && !sizes.contains(name)) {
      throw UsageError(fmt::format("--dim {}: the model's inputs have no symbol '{}'. They have: {}", flag, name,
                                   symbols.empty() ? "none" : fmt::to_string(fmt::join(symbols, ", "))));
    }
    if (sizes.emplace(name, size).first->second != size) {
      throw UsageError(fmt::format("--dim {}: '{}' is already {}", flag, name, sizes[name]));
    }
  }
  return sizes;
}

const TensorInfo& input_named(const std::string& name, const Manifest& manifest) {
  const auto input = std::ranges::find(manifest.inputs, name, &TensorInfo::name);
  if (input != manifest.inputs.end()) return *input;
  std::vector<std::string> names(manifest.inputs.size());
  std::ranges::transform(manifest.inputs, names.begin(), &TensorInfo::name);
  throw InputError(fmt::format("the model has no input '{}'. Its inputs are: {}", name, fmt::join(names, ", ")));
}

/// From a .npz file it takes the array of the input's name, or else the only one.
Tensor read_input(const TensorInfo& input, const std::string& path) {
  if (!path.ends_with(".npz")) return read_npy(path, input.dtype);
  const Feeds arrays = read_npz(path, [&](const std::string& name, bool is_alone) {
    return is_alone || name == input.name ? std::optional(input.dtype) : std::nullopt;
  });
  if (arrays.empty()) throw InputError(fmt::format("{} has no array '{}'", path, input.name));
  return arrays.begin()->second;
}

/// What one `--input` gives.
Feeds read_flag(const std::string& flag, const Manifest& manifest) {
  const std::size_t equals = flag.find('=');
  if (flag.ends_with(".npz") && (equals == std::string::npos || std::filesystem::exists(flag)))
    return read_npz(flag, [&](const std::string& name, bool) { return input_named(name, manifest).dtype; });
  if (equals == std::string::npos)
    throw UsageError(fmt::format("--input takes NAME=FILE.npy or FILE.npz, not '{}'", flag));
  const std::string name = flag.substr(0, equals);
  return {{name, read_input(input_named(name, manifest), flag.substr(equals + 1))}};
}

Feeds read_files(const std::vector<std::string>& flags, const Manifest& manifest) {
  Feeds feeds;
  for (const std::string& flag : flags) {
    for (const auto& [name, tensor] : read_flag(flag, manifest)) {
      if (!feeds.emplace(name, tensor).second) throw UsageError(fmt::format("--input gives '{}' twice", name));
    }
  }
  return feeds;
}

std::vector<std::int64_t> choose_shape(const TensorInfo& input, DimBinding& sizes) {
  std::vector<std::int64_t> shape;
  for (const Dim& dim : input.shape) {
    for (const std::string& symbol : dim.symbols()) {
      if (sizes.emplace(symbol, 1).second) fmt::print(stderr, "note: {0} is 1; set it with --dim {0}=SIZE\n", symbol);
    }
    shape.push_back(dim.size(sizes).value());
  }
  return shape;
}

/// Floats are standard normal. Integers are 0 or 1, which suits token ids, masks and indices alike.
Tensor random_tensor(DType dtype, std::vector<std::int64_t> shape, std::mt19937& random) {
  const std::string_view name = name_of(dtype);
  const bool is_float = name.starts_with('f') || name.starts_with("bf");
  const Tensor tensor(DType::f32, std::move(shape));
  std::normal_distribution<float> normal;
  for (float& value : tensor.values<float>()) value = is_float ? normal(random) : static_cast<float>(random() % 2);
  return converted(tensor, dtype);
}

}  // namespace

DimBinding sizes_in(const Feeds& feeds, const Manifest& manifest) {
  DimBinding sizes;
  for (const TensorInfo& input : manifest.inputs) {
    const auto feed = feeds.find(input.name);
    if (feed == feeds.end() || feed->second.shape().size() != input.shape.size()) continue;
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      const std::vector<std::string> symbols = input.shape[axis].symbols();
      if (symbols.size() == 1 && input.shape[axis] == Dim(symbols[0])) {
        sizes.emplace(symbols[0], feed->second.shape()[axis]);
      }
    }
  }
  return sizes;
}

Feeds make_feeds(const Manifest& manifest, const InputFlags& flags, const CompileOptions& options) {
  DimBinding sizes = parse_dims(flags.dims, manifest, options.dim_binding());
  Feeds feeds = read_files(flags.files, manifest);
  for (const auto& [symbol, size] : sizes_in(feeds, manifest)) {
    if (sizes.emplace(symbol, size).first->second != size) {
      throw InputError(fmt::format("--dim makes '{}' {}, but the input files make it {}", symbol, sizes[symbol], size));
    }
  }
  std::mt19937 random(flags.seed);
  for (const TensorInfo& input : manifest.inputs) {
    if (!feeds.contains(input.name)) feeds[input.name] = random_tensor(input.dtype, choose_shape(input, sizes), random);
  }
  return feeds;
}

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Graph graph;
  const std::vector<Dim> shape(tensor.shape().begin(), tensor.shape().end());
  graph.output("result", cast(graph.input("source", shape, tensor.dtype()), dtype));
  return interpret(graph, {{"source", tensor}}).front();
}

}  // namespace ferrule::cli
