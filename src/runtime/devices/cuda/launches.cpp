#include "runtime/devices/cuda/launches.hpp"

#include <algorithm>

namespace ferrule::cuda {
namespace {

constexpr Edge programmatic_edge{.from_port = 1, .type = 1};

/// How its blocks are placed together, if they are.
std::optional<LaunchAttribute> placement_of(const KernelLaunch& launch) {
  if (launch.is_cooperative) return LaunchAttribute{LaunchAttribute::cooperative, {1}};
  if (launch.cluster == 1) return std::nullopt;
  return LaunchAttribute{LaunchAttribute::cluster_dimension, {static_cast<std::uint32_t>(launch.cluster), 1, 1}};
}

/// The driver copies them in the call that is given them.
class Parameters {
 public:
  explicit Parameters(const KernelLaunch& launch) : problem_(const_cast<Int*>(launch.arguments.data())) {
    for (const BoundTensorMap& map : launch.tensor_maps) maps_.push_back(map.encode(launch.arguments));
  }
  void** pointers() {
    pointers_ = {problem_, maps_.data()};
    return pointers_.data();
  }

 private:
  void* problem_;
  std::vector<BoundTensorMap::Encoded> maps_;
  std::array<void*, 2> pointers_{};
};

}  // namespace

void enqueue(const KernelLaunch& launch, Handle stream) {
  std::array<LaunchAttribute, 2> attributes{};
  std::uint32_t count = 0;
  if (launch.overlaps) attributes.at(count++) = {LaunchAttribute::programmatic_serialization, {1}};
  if (const auto placement = placement_of(launch)) attributes.at(count++) = *placement;
  const LaunchConfig config{launch.shape, stream, attributes.data(), count};
  api().launch(&config, launch.function, Parameters(launch).pointers(), nullptr);
}

// Built node by node. Capturing a stream would fail whenever another thread waited for the whole GPU.
LaunchGraph::LaunchGraph(const Gpu& gpu, std::span<const KernelLaunch> launches) {
  Handle handle = nullptr;
  api().create_graph(&handle, 0);
  graph_ = gpu.own(handle, api().destroy_graph);
  for (const KernelLaunch& launch : launches) {
    Parameters parameters(launch);
    const KernelNode node{launch.function, launch.shape, parameters.pointers()};
    api().add_node(&handle, graph_.get(), nullptr, 0, &node);
    if (const auto placement = placement_of(launch))
      api().set_node_attribute(handle, placement->id, placement->value.data());
    const Edge edge = launch.overlaps ? programmatic_edge : Edge();
    if (!nodes_.empty()) api().add_edges(graph_.get(), &nodes_.back(), &handle, &edge, 1);
    nodes_.push_back(handle);
  }
  api().instantiate(&handle, graph_.get(), 0);
  instance_ = gpu.own(handle, api().destroy_instance);
}

void LaunchGraph::update(std::size_t position, const KernelLaunch& launch) const {
  Parameters parameters(launch);
  const KernelNode node{launch.function, launch.shape, parameters.pointers()};
  api().update_node(instance_.get(), nodes_[position], &node);
}

const LaunchGraph* RecurringGraphs::graph_for(const Gpu& gpu, std::span<const KernelLaunch> launches,
                                              std::size_t driver_calls) {
  constexpr std::size_t most_kept = 16;
  // Building a graph takes as long as so many launches or updates of each node.
  constexpr std::size_t calls_to_build = 3;
  Ints arguments;
  for (const KernelLaunch& launch : launches)
    arguments.insert(arguments.end(), launch.arguments.begin(), launch.arguments.end());
  if (const auto found = std::ranges::find(recent_, arguments, &Entry::arguments); found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    if (recent_.size() == most_kept) recent_.pop_back();
    recent_.push_front({std::move(arguments)});
  }
  Entry& entry = recent_.front();
  entry.driver_calls += driver_calls;
  if (!entry.graph && entry.driver_calls >= calls_to_build * launches.size()) entry.graph.emplace(gpu, launches);
  return entry.graph ? &*entry.graph : nullptr;
}

double seconds_of(const Gpu& gpu, Handle stream, const std::function<void()>& work) {
  const Resource start = gpu.event(true);
  const Resource end = gpu.event(true);
  api().record_event(start.get(), stream);
  work();
  api().record_event(end.get(), stream);
  api().synchronize(stream);
  float milliseconds = 0;
  api().milliseconds_between(&milliseconds, start.get(), end.get());
  return milliseconds * 1e-3;
}

double seconds_for(const Gpu& gpu, const KernelLaunch& launch, Handle stream) {
  constexpr int repeats = 16;
  const LaunchGraph graph(gpu, std::vector(repeats, launch));
  // The first replay warms up, and keeps the GPU busy while the second is submitted.
  graph.replay(stream);
  return seconds_of(gpu, stream, [&] { graph.replay(stream); }) / repeats;
}

}  // namespace ferrule::cuda
