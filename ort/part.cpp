#include "part.hpp"

#include <algorithm>
#include <set>

namespace ferrule::ort {
namespace {

bool fits(const std::vector<TensorInfo>& declared, const std::vector<Tensor>& inputs) {
  std::map<std::string, std::int64_t> sizes;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].shape().size() != declared[i].shape.size()) return false;
    for (std::size_t axis = 0; const Dim& dim : declared[i].shape) {
      const std::int64_t size = inputs[i].shape()[axis++];
      const std::int64_t first_of_its_name = sizes.try_emplace(dim.text(), size).first->second;
      if (size != dim.size().value_or(first_of_its_name)) return false;
    }
  }
  return true;
}

/// Keeps the declared numbers that have proved right, and frees every other size.
Extents confirmed_extents(const TensorInfo& declared, const Tensor& input) {
  Extents extents(input.shape().size());
  if (declared.shape.size() != extents.size()) return extents;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (declared.shape[axis].size() == input.shape()[axis]) extents[axis] = input.shape()[axis];
  }
  return extents;
}

}  // namespace

bool has_checked_shapes(const Manifest& manifest, const Names& graph_inputs) {
  std::set<std::string> symbols;
  for (const TensorInfo& input : manifest.inputs) {
    if (std::ranges::count(graph_inputs, input.name) == 0) return false;
    for (const Dim& dim : input.shape) {
      if (!dim.size() && !symbols.insert(dim.text()).second) return false;
    }
  }
  return true;
}

Part::Part(Model compiled, const std::filesystem::path& source, CompileOptions options)
    : declared_(std::move(compiled)), options_(std::move(options)), source_(source, std::ios::binary) {
  // A general version has none of the model's names for its sizes.
  options_.dim_binding({});
}

std::vector<Tensor> Part::run(const std::vector<Tensor>& inputs) {
  if (!source_.is_open() || fits(manifest().inputs, inputs)) return declared_.run(inputs);
  return general_version(inputs).run(inputs);
}

Model Part::general_version(const std::vector<Tensor>& inputs) {
  std::vector<Extents> shapes;
  for (std::size_t i = 0; i < inputs.size(); ++i) shapes.push_back(confirmed_extents(manifest().inputs[i], inputs[i]));
  const std::scoped_lock lock(mutex_);
  if (!general_.contains(shapes)) {
    source_.seekg(0);
    const std::string bytes = with_input_shapes(std::string(std::istreambuf_iterator<char>(source_), {}), shapes);
    general_.emplace(shapes, compile(std::as_bytes(std::span(bytes)), options_));
  }
  return general_.at(shapes);
}

}  // namespace ferrule::ort
