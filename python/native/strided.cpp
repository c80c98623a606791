#include "strided.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "ferrule/ops.hpp"

namespace ferrule::python {
namespace {

/// result[i, j, ...] = storage[offsets0[i] + offsets1[j] + ...]
Graph gather_graph(DType dtype, std::size_t rank) {
  Graph graph("dense_copy");
  const Value storage = graph.input("storage", {"extent"}, dtype);
  Value offset = graph.scalar(0, DType::i64);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    std::vector<Dim> shape(rank - axis, 1);
    shape.front() = "size" + std::to_string(axis);
    offset = offset + reshape(graph.input("offsets" + std::to_string(axis), {shape.front()}, DType::i64), shape);
  }
  graph.output("result", gather(storage, offset, 0));
  return graph;
}

Model gather_model(DType dtype, std::size_t rank, Device device) {
  static std::mutex mutex;
  // Never destroyed, since the CUDA driver may shut down first.
  static auto& models = *new std::map<std::tuple<DType, std::size_t, int>, Model>;
  const std::scoped_lock lock(mutex);
  const std::tuple key(dtype, rank, device.index);
  if (!models.contains(key)) {
    CompileOptions options;
    options.device("cuda:" + std::to_string(device.index)).cache_dir(CompileOptions::from_env().cache_dir());
    models.emplace(key, compile(gather_graph(dtype, rank), options));
  }
  return models.at(key);
}

}  // namespace

bool is_dense(const Tensor& tensor, std::span<const std::int64_t> strides) {
  if (tensor.size() == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    if (tensor.shape()[axis] != 1 && strides[axis] != expected) return false;
    expected *= tensor.shape()[axis];
  }
  return true;
}

Tensor dense_copy(const Tensor& tensor, std::span<const std::int64_t> strides, const RunOptions& options) {
  std::vector<Tensor> inputs(1);
  std::int64_t lowest = 0;  // Negative strides reach below `data()`.
  std::int64_t extent = 1;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const std::int64_t size = tensor.shape()[axis];
    const std::int64_t reach = (size - 1) * strides[axis];
    const std::int64_t below = std::min<std::int64_t>(reach, 0);
    const std::span offsets = inputs.emplace_back(DType::i64, std::vector{size}).values<std::int64_t>();
    for (std::int64_t i = 0; i < size; ++i) offsets[i] = i * strides[axis] - below;
    lowest += below;
    extent += std::abs(reach);
  }
  char* start = static_cast<char*>(tensor.data()) + lowest * static_cast<std::int64_t>(size_of(tensor.dtype()));
  inputs.front() = Tensor(tensor.dtype(), {extent}, start, tensor.owner(), tensor.device());
  return gather_model(tensor.dtype(), strides.size(), tensor.device()).run(inputs, options).front();
}

}  // namespace ferrule::python
