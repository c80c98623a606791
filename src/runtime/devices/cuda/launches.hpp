// Kernel launches, one by one or as a CUDA graph.
#pragma once

#include <list>
#include <optional>

#include "runtime/devices/cuda/gpu.hpp"
#include "runtime/devices/cuda/tensor_map.hpp"

namespace ferrule::cuda {

/// Its arguments are the words of the kernel's `Arguments`. Its `TensorMaps`, if it has any, are a second parameter.
struct KernelLaunch {
  Handle function = nullptr;
  LaunchShape shape;
  int cluster = 1;
  /// Programmatic dependent launch: it may start before the launch before it has ended.
  bool overlaps = false;
  bool is_cooperative = false;
  Ints arguments;
  std::vector<BoundTensorMap> tensor_maps;
};

void enqueue(const KernelLaunch& launch, Handle stream);

/// Launches that are replayed as one.
class LaunchGraph {
 public:
  LaunchGraph(const Gpu& gpu, std::span<const KernelLaunch> launches);
  /// For a launch whose arguments have changed.
  void update(std::size_t position, const KernelLaunch& launch) const;
  void replay(Handle stream) const { api().launch_graph(instance_.get(), stream); }

 private:
  Resource graph_;
  Resource instance_;
  std::vector<Handle> nodes_;
};

/// For launches whose buffers move in every run. A framework's allocator takes turns among a few sets of addresses, and
/// each set that keeps coming back gets a graph of its own.
class RecurringGraphs {
 public:
  /// Null until these arguments have cost as much as a graph would, at `driver_calls` for each run without one. Only
  /// the arguments may differ between calls.
  const LaunchGraph* graph_for(const Gpu& gpu, std::span<const KernelLaunch> launches, std::size_t driver_calls);

 private:
  struct Entry {
    Ints arguments;
    std::size_t driver_calls = 0;
    std::optional<LaunchGraph> graph;
  };
  std::list<Entry> recent_;
};

/// How long the GPU takes for what `work` queues.
double seconds_of(const Gpu& gpu, Handle stream, const std::function<void()>& work);
/// The time of one launch among many like it, which leaves out the cost of starting.
double seconds_for(const Gpu& gpu, const KernelLaunch& launch, Handle stream);

}  // namespace ferrule::cuda
