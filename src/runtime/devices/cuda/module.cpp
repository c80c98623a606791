// Loads a program's cubins, and turns dispatches into launches.
#include <algorithm>
#include <set>

#include "base/lists.hpp"
#include "runtime/devices/cuda/choices.hpp"
#include "runtime/devices/cuda/launches.hpp"
#include "runtime/format/archive.hpp"
#include "runtime/format/checksum.hpp"

namespace ferrule::cuda {
namespace {

using runtime::Dispatch;
using runtime::evaluate_for;

// A graph costs more to launch than this many kernels do.
constexpr std::size_t max_direct_launches = 2;
// Updating so few nodes of a graph takes no longer than looking for a graph that has their addresses.
constexpr std::size_t max_few_moved = 3;
constexpr std::size_t min_many_moved = 16;
constexpr Int max_blocks = INT32_MAX;

bool has_tiles(const Schedule& schedule) {
  return schedule.tiling.rows > 0 && schedule.tiling.style == Tiling::Style::block_per_tile;
}

/// So much that an SM holds only this many blocks, since each also takes a kilobyte for the system.
int shared_bytes_to_fit(Int blocks, const Gpu& gpu) {
  return static_cast<int>((gpu.shared_bytes + 1024) / (blocks + 1));
}

class Cubins final : public runtime::Module {
 public:
  Cubins(const Gpu& on, const runtime::Program& loaded, bool may_use_graphs)
      : gpu(on), program(loaded), uses_graphs(may_use_graphs) {
    int launches = 0;
    for_each_launch(program.steps, [&](const runtime::Launch&) { ++launches; });
    for (const runtime::Kernel& kernel : program.kernels) {
      const KernelCode& code = code_of(kernel);
      std::vector<Handle>& handles = functions.emplace_back();
      for (int i = 0; i < std::ssize(code.schedules); ++i) {
        const bool is_usable = code.fits(i, gpu) && !code.schedules[i].cubin.empty();
        handles.push_back(is_usable ? load(code, code.schedules[i], launches > 1) : nullptr);
      }
    }
  }

  std::unique_ptr<runtime::CommandList> record(std::span<const Dispatch> dispatches,
                                               runtime::IndexError* error) const override;

  const Gpu& gpu;
  const runtime::Program& program;
  const bool uses_graphs;
  std::vector<std::vector<Handle>> functions;  ///< For each schedule of each kernel, if it can be used.

 private:
  Handle load(const KernelCode& code, const Schedule& schedule, bool overlaps_others) {
    constexpr int max_dynamic_shared_attribute = 8;
    constexpr int shared_carveout_attribute = 9;
    modules_.push_back(gpu.load_module(gpu.runs_cubins_for(code.capability) ? schedule.cubin : schedule.ptx));
    Handle function = nullptr;
    api().find_function(&function, modules_.back().get(), "kernel");
    const int most_shared_bytes =
        std::max(schedule.shared_bytes, has_tiles(schedule) ? shared_bytes_to_fit(1, gpu) : 0);
    api().set_function_attribute(function, max_dynamic_shared_attribute, most_shared_bytes);
    // Two kernels share an SM only if they agree on how its memory is divided.
    const bool needs_cache = schedule.tiling.style == Tiling::Style::few_columns;
    if (overlaps_others && !needs_cache) api().set_function_attribute(function, shared_carveout_attribute, 100);
    return function;
  }

  std::vector<Resource> modules_;
};

class Commands final : public runtime::CommandList {
 public:
  Commands(const Cubins& module, std::span<const Dispatch> dispatches, runtime::IndexError* error)
      : module_(module), dispatches_(dispatches.begin(), dispatches.end()), launches_(dispatches.size()) {
    for (std::size_t i = 0; i < dispatches.size(); ++i) {
      const Dispatch& dispatch = dispatches[i];
      if (code_for(i).has_narrow_axes) runtime::check_narrow_extents(module_.program, dispatch);
      configure(i, choices_for(i).front());
      Ints& arguments = launches_[i].arguments = dispatch.addresses;
      if (code_for(i).describe_region) {
        code_for(i).describe_region(arguments, dispatch.scalars);
      } else {
        arguments = joined(joined(arguments, dispatch.scalars), {address_of(error), dispatch.launch->first_site});
      }
    }
  }

  void set_address(std::size_t dispatch, std::size_t argument, Int address) override {
    launches_[dispatch].arguments[argument] = address;
    if (moved_.empty() || moved_.back() != dispatch) moved_.push_back(dispatch);
  }

  void launch(Handle stream, std::byte*) override { launch_from(0, stream); }

  bool launch_and_wait_for(std::size_t count, Handle stream, std::byte*) override {
    for (const KernelLaunch& each : std::span(launches_).first(count)) enqueue(each, stream);
    if (!reached_) reached_ = module_.gpu.event(false);
    api().record_event(reached_.get(), stream);
    launch_from(count, stream);
    api().synchronize_event(reached_.get());
    return true;
  }

  void launch_one(std::size_t dispatch, Handle stream, std::byte*) override {
    has_launched_ = true;
    enqueue(launches_[dispatch], stream);
  }

  std::vector<double> launch_timed(Handle stream, std::byte*) override {
    std::vector<double> seconds;
    for (std::size_t i = 0; i < launches_.size(); ++i) {
      const auto launch_once = [&] { enqueue(launches_[i], stream); };
      seconds.push_back(dispatches_[i].is_repeatable ? measure(i, stream)
                                                     : seconds_of(module_.gpu, stream, launch_once));
    }
    return seconds;
  }

  void rehearse(std::size_t dispatch, std::span<const Int> addresses, Handle stream, std::byte*) override {
    KernelLaunch moved = launches_[dispatch];
    moved.overlaps = false;
    std::ranges::copy(addresses, moved.arguments.begin());
    enqueue(moved, stream);
    api().synchronize(stream);
  }

  std::vector<std::string> choices(std::size_t dispatch) const override {
    std::vector<std::string> names;
    for (const Choice& choice : choices_for(dispatch)) names.push_back(name_of(code_for(dispatch), choice));
    return names;
  }
  void choose(std::size_t dispatch, std::size_t choice) override {
    configure(dispatch, choices_for(dispatch).at(choice));
    drop_graphs();
  }
  double measure(std::size_t dispatch, Handle stream) override {
    return seconds_for(module_.gpu, launches_[dispatch], stream);
  }
  std::string fingerprint(std::size_t dispatch) const override {
    std::string text = fmt::format("{} {}", module_.gpu.name, dispatches_[dispatch].scalars);
    for (const Schedule& schedule : code_for(dispatch).schedules)
      text += fmt::format(" {:x}", runtime::hash_of(schedule.cubin));
    return text;
  }

 private:
  void launch_from(std::size_t first, Handle stream) {
    const std::span rest = std::span(launches_).subspan(first);
    if (std::exchange(graph_start_, first) != first) drop_graphs();
    // Sizes that come only once never repay a graph, so it is built for their second launch.
    const bool is_reused = std::exchange(has_launched_, true);
    // Updating a graph's node takes as long as a launch, and the GPU would idle until the last is done.
    const bool has_many_moved = moved_.size() > std::max(launches_.size() / 4, min_many_moved);
    const std::size_t driver_calls = has_many_moved ? launches_.size() : moved_.size();
    if (graph_) stale_.insert(moved_.begin(), moved_.end());
    moved_.clear();
    const bool wants_graph = is_reused && module_.uses_graphs && launches_.size() > max_direct_launches;
    if (wants_graph && driver_calls > max_few_moved) {
      if (const LaunchGraph* own = recurring_.graph_for(module_.gpu, rest, driver_calls)) return own->replay(stream);
    }
    if (!wants_graph || has_many_moved) {
      for (const KernelLaunch& each : rest) enqueue(each, stream);
      return;
    }
    if (!graph_) graph_.emplace(module_.gpu, rest);
    for (const std::size_t dispatch : stale_) {
      if (dispatch >= first) graph_->update(dispatch - first, launches_[dispatch]);
    }
    stale_.clear();
    graph_->replay(stream);
  }

  void drop_graphs() {
    graph_.reset();
    stale_.clear();
    recurring_ = {};
  }

  const KernelCode& code_for(std::size_t dispatch) const {
    return code_of(module_.program.kernels[dispatches_[dispatch].launch->kernel]);
  }
  std::vector<Choice> choices_for(std::size_t dispatch) const {
    const std::vector<Handle>& functions = module_.functions[dispatches_[dispatch].launch->kernel];
    std::vector<int> usable;
    for (int i = 0; i < std::ssize(functions); ++i) {
      if (functions[i]) usable.push_back(i);
    }
    return rank_choices(code_for(dispatch), usable, dispatches_[dispatch].scalars, module_.gpu.sms);
  }

  /// Sets everything of a launch but its arguments.
  void configure(std::size_t dispatch, const Choice& choice) {
    const Schedule& schedule = code_for(dispatch).schedules[choice.schedule];
    const Int blocks = evaluate_for(schedule.blocks, dispatches_[dispatch].scalars) * choice.split;
    if (blocks > max_blocks)
      fail<InputError>("these inputs need {} blocks in one kernel, and CUDA allows {}", blocks, max_blocks);
    KernelLaunch& launch = launches_[dispatch];
    launch.function = module_.functions[dispatches_[dispatch].launch->kernel][choice.schedule];
    launch.is_cooperative = code_for(dispatch).is_cooperative;
    launch.cluster = choice.split * schedule.tiling.multicast;
    const Int resident = Int{module_.gpu.sms / launch.cluster} * launch.cluster;
    launch.shape.grid[0] =
        launch.is_cooperative || schedule.tiling.is_persistent() ? std::min(blocks, resident) : blocks;
    launch.shape.block[0] = schedule.threads;
    launch.shape.shared_bytes = schedule.shared_bytes;
    launch.tensor_maps.clear();
    for (const TensorMap& map : schedule.tensor_maps)
      launch.tensor_maps.emplace_back(map, dispatches_[dispatch].scalars);
    const bool follows_cooperative = dispatch > 0 && code_for(dispatch - 1).is_cooperative;
    launch.overlaps = code_for(dispatch).is_hopper_or_later() && !launch.is_cooperative && !follows_cooperative;
    // Blocks that start early crowd onto the SMs that are free first, and then take several times as long. A trick
    // spreads them: each asks for shared memory that it does not need.
    if (launch.overlaps && has_tiles(schedule) && !streams_weights(dispatch, schedule)) {
      const Int share = ceil_div(std::max<Int>(blocks, 1), static_cast<Int>(usable_sms(module_.gpu.sms, choice.split)));
      launch.shape.shared_bytes = std::max(schedule.shared_bytes, shared_bytes_to_fit(share, module_.gpu));
    }
  }

  /// Such a product waits for memory, and gains more by prefetching beside the kernel before it.
  bool streams_weights(std::size_t dispatch, const Schedule& schedule) const {
    constexpr Int few_rows = 64;
    const Expr rows = module_.program.kernels[dispatches_[dispatch].launch->kernel].extents[1];
    return schedule.uses_tensor_cores && evaluate_for(rows, dispatches_[dispatch].scalars) <= few_rows;
  }

  const Cubins& module_;
  const std::vector<Dispatch> dispatches_;
  std::vector<KernelLaunch> launches_;
  bool has_launched_ = false;
  std::optional<LaunchGraph> graph_;
  RecurringGraphs recurring_;
  std::size_t graph_start_ = 0;  ///< The launches before this one are not in it.
  Resource reached_;
  std::vector<std::size_t> moved_;  ///< The launches whose arguments have changed since the last run.
  std::set<std::size_t> stale_;     ///< Those that the graph has older arguments for.
};

std::unique_ptr<runtime::CommandList> Cubins::record(std::span<const Dispatch> dispatches,
                                                     runtime::IndexError* error) const {
  return std::make_unique<Commands>(*this, dispatches, error);
}

}  // namespace

std::unique_ptr<runtime::Module> Gpu::load(const runtime::Program& program,
                                           const runtime::ModuleSettings& settings) const {
  return std::make_unique<Cubins>(*this, program, settings.uses_graphs);
}

void fields(runtime::Archive& archive, TensorMap::Dimension& x) { archive.fields(x.extent, x.stride_bytes, x.box); }

void fields(runtime::Archive& archive, TensorMap::Slide& x) { archive.fields(x.lower, x.upper, x.stride); }

void fields(runtime::Archive& archive, TensorMap& x) {
  archive.fields(x.argument, x.offset_bytes, x.dimensions, x.slides);
}

void fields(runtime::Archive& archive, Schedule& x) {
  archive.fields(x.blocks, x.threads, x.shared_bytes, x.tiling.rows, x.tiling.columns, x.tiling.stages, x.blocks_per_sm,
                 x.uses_tensor_cores, x.cubin, x.ptx, x.tiling.style, x.tiling.multicast, x.gathers, x.tensor_maps,
                 x.splits_in_thirds);
}

void KernelCode::fields(runtime::Archive& archive) {
  archive.fields(schedules, capability, depth_bytes, split_keys, has_narrow_axes, is_cooperative, keys, has_masks,
                 has_blocks, epilogue_cost);
}

}  // namespace ferrule::cuda
