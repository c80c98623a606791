// Turns dispatches into one command buffer, which is recorded once and submitted for each run.
//
// Kernels read their arguments from device memory. So a buffer that moves costs a small copy, and a new recording only
// if it changes which dispatches depend on each other.
#include <algorithm>

#include "runtime/devices/vulkan/barriers.hpp"
#include "runtime/devices/vulkan/pipelines.hpp"
#include "runtime/format/checksum.hpp"

namespace ferrule::vulkan {
namespace {

using runtime::Dispatch, runtime::Stream;
using runtime::evaluate_for;

// Every device takes a grid with two sides of this length.
constexpr Int max_grid_side = 65535;
// More than a compiler peels off a loop.
constexpr Int probe_iterations = 8;
constexpr Int max_workgroups = INT32_MAX;

class Shaders final : public runtime::Module {
 public:
  Shaders(const Gpu& on, const runtime::Program& loaded, const runtime::ModuleSettings& settings)
      : gpu(on),
        program(loaded),
        pipelines(gpu, program.kernels.empty() ? 0 : code_of(program.kernels.front()).subgroup_size, settings.cache) {
    for_each_launch(program.steps, [&](const runtime::Launch& launch) { check_needs(launch); });
    // No run should have to compile, whatever its sizes.
    std::vector<const Schedule*> possible;
    for (const runtime::Kernel& kernel : program.kernels) {
      const KernelCode& code = code_of(kernel);
      if (sym::fixed_sizes(kernel.extents) && code.schedules.size() > 1) {
        possible.push_back(code.ranked({}, gpu.adapter.cores).front().schedule);
        continue;
      }
      for (const Schedule& schedule : code.schedules) possible.push_back(&schedule);
    }
    pipelines.of(possible);
  }

  std::unique_ptr<runtime::CommandList> record(std::span<const Dispatch> dispatches,
                                               runtime::IndexError* error) const override;

  const Gpu& gpu;
  const runtime::Program& program;
  const Pipelines pipelines;

 private:
  void check_needs(const runtime::Launch& launch) const {
    const auto refuse = [&](const char* what, const char* feature) {
      fail<DeviceError>("{}: needs {}, and the {} lacks the feature {}", fmt::join(launch.sources, ", "), what,
                        gpu.adapter.name(), feature);
    };
    for (const Schedule& schedule : code_of(program.kernels[launch.kernel]).schedules) {
      if (schedule.needs.f64 && !gpu.adapter.offers.f64) refuse("f64", "shaderFloat64");
      if (schedule.needs.i64_atomics && !gpu.adapter.offers.i64_atomics)
        refuse("atomic updates of 64-bit elements", "shaderBufferInt64Atomics");
    }
  }
};

class Commands final : public runtime::CommandList {
 public:
  Commands(const Shaders& module, std::span<const Dispatch> dispatches, runtime::IndexError* error)
      : module_(module), gpu_(module.gpu), dispatches_(dispatches.begin(), dispatches.end()), error_(error) {
    std::size_t words = 0;
    for (std::size_t i = 0; i < dispatches.size(); ++i) {
      if (code_for(i).has_narrow_axes) runtime::check_narrow_extents(module_.program, dispatches[i]);
      const std::vector<Choice> choices = ranked(i);
      launches_.push_back({.first_word = words, .choice = choices.front()});
      for (const Choice& choice : choices) scratch_bytes_ = std::max(scratch_bytes_, choice.scratch_bytes());
      const std::size_t own = dispatches[i].addresses.size() + dispatches[i].scalars.size();
      words += round_up(zero_arguments + own + last_arguments, zero_arguments);
    }
    counters_offset_ = words * sizeof(Int);
    arguments_.resize(words +
                      (scratch_bytes_ > 0 ? max_split_workgroups / 2 * sizeof(std::uint32_t) / sizeof(Int) : 0));
    device_arguments_ = gpu_.allocate_on(nullptr, arguments_.size() * sizeof(Int));
    arguments_address_ = gpu_.heap.find(device_arguments_.get()).value().address;
    find_pipelines();
  }

  ~Commands() override { discard_recording(); }
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;

  void set_address(std::size_t dispatch, std::size_t argument, Int address) override {
    dispatches_[dispatch].addresses[argument] = address;
    launches_[dispatch].is_stale = has_stale_ = true;
  }

  Int scratch_bytes() const override { return scratch_bytes_; }
  Int rehearsal_bytes(std::size_t dispatch) const override { return launches_[dispatch].choice.scratch_bytes(); }

  void launch(Stream, std::byte* scratch) override {
    if (launches_.empty()) return;
    use_scratch(scratch);
    update_arguments();
    if (!recorded_.handle) {
      recorded_ = gpu_.queue.record_reusable([&](VkCommandBuffer commands) {
        for (std::size_t i = 0; i < launches_.size(); ++i) {
          if (barriers_[i]) record_compute_barrier(commands);
          record_dispatch(commands, launches_[i]);
        }
      });
    }
    gpu_.queue.submit(recorded_);
  }

  void launch_one(std::size_t dispatch, Stream, std::byte* scratch) override {
    use_scratch(scratch);
    update_arguments();
    gpu_.queue.record([&](VkCommandBuffer commands) { record_dispatch(commands, launches_[dispatch]); });
  }

  std::vector<double> launch_timed(Stream, std::byte* scratch) override {
    use_scratch(scratch);
    std::vector<double> seconds;
    for (std::size_t i = 0; i < launches_.size(); ++i)
      seconds.push_back(dispatches_[i].is_repeatable ? seconds_among_many(i) : mean_seconds(i, 1));
    return seconds;
  }

  void rehearse(std::size_t dispatch, std::span<const Int> addresses, Stream stream, std::byte* scratch) override {
    const Ints own = std::exchange(dispatches_[dispatch].addresses, {addresses.begin(), addresses.end()});
    launches_[dispatch].is_stale = has_stale_ = true;
    launch_one(dispatch, stream, scratch);
    gpu_.wait(stream);
    for (std::size_t i = 0; i < own.size(); ++i) set_address(dispatch, i, own[i]);
  }

  std::vector<std::string> choices(std::size_t dispatch) const override {
    std::vector<std::string> names;
    for (const Choice& choice : ranked(dispatch)) names.push_back(choice.name());
    return names;
  }
  void choose(std::size_t dispatch, std::size_t choice) override {
    launches_[dispatch].choice = ranked(dispatch).at(choice);
    launches_[dispatch].is_stale = has_stale_ = true;
    find_pipelines();
    discard_recording();
  }
  double measure(std::size_t dispatch, Stream) override {
    const runtime::Memory scratch = gpu_.allocate_on(nullptr, launches_[dispatch].choice.scratch_bytes());
    use_scratch(static_cast<std::byte*>(scratch.get()));
    return seconds_among_many(dispatch);
  }
  std::string fingerprint(std::size_t dispatch) const override {
    std::string text = fmt::format("{} {}", gpu_.adapter.name(), dispatches_[dispatch].scalars);
    for (const Schedule& schedule : code_for(dispatch).schedules)
      text += fmt::format(" {:x}", runtime::hash_of(schedule.spirv));
    return text;
  }

 private:
  struct Launch {
    std::size_t first_word;
    Choice choice;
    VkPipeline pipeline = VK_NULL_HANDLE;
    bool is_stale = true;  ///< Whether the device has older arguments.
  };

  const KernelCode& code_for(std::size_t dispatch) const {
    return code_of(module_.program.kernels[dispatches_[dispatch].launch->kernel]);
  }
  std::vector<Choice> ranked(std::size_t dispatch) const {
    return code_for(dispatch).ranked(dispatches_[dispatch].scalars, gpu_.adapter.cores);
  }

  void find_pipelines() {
    std::vector<const Schedule*> schedules;
    for (const Launch& launch : launches_) {
      if (launch.choice.workgroups > max_workgroups) {
        fail<InputError>("these inputs need {} workgroups in one kernel, and at most {} are allowed",
                         launch.choice.workgroups, max_workgroups);
      }
      schedules.push_back(launch.choice.schedule);
    }
    for (std::size_t i = 0; const VkPipeline pipeline : module_.pipelines.of(schedules))
      launches_[i++].pipeline = pipeline;
  }

  /// An empty buffer may have no memory, and yet a bad index into it reads its first row.
  Int device_address_of(Int pointer, Int bytes) const {
    if (bytes == 0) return static_cast<Int>(arguments_address_);
    const std::optional<Heap::Place> place = gpu_.heap.find(reinterpret_cast<const void*>(pointer));
    ensure(place.has_value(), "a kernel's buffer is not on its device");
    return static_cast<Int>(place->address);
  }

  void use_scratch(std::byte* scratch) {
    const std::optional<Heap::Place> place = gpu_.heap.find(scratch);
    if (!place || std::exchange(scratch_address_, place->address) == place->address) return;
    for (Launch& launch : launches_) {
      if (launch.choice.parts > 1) launch.is_stale = has_stale_ = true;
    }
  }

  void update_arguments() {
    const Int generation = gpu_.heap.generation();
    const bool have_chunks_gone = std::exchange(heap_generation_, generation) != generation;
    if (!std::exchange(has_stale_, false) && !have_chunks_gone) return;
    for (std::size_t i = 0; i < launches_.size(); ++i) {
      if (!std::exchange(launches_[i].is_stale, false) && !have_chunks_gone) continue;
      const Dispatch& dispatch = dispatches_[i];
      Int* word = &arguments_[launches_[i].first_word + zero_arguments];
      for (std::size_t buffer = 0; buffer < dispatch.addresses.size(); ++buffer)
        *word++ = device_address_of(dispatch.addresses[buffer], dispatch.bytes[buffer]);
      word = std::ranges::copy(dispatch.scalars, word).out;
      word[error_argument] = device_address_of(address_of(error_), sizeof *error_);
      word[first_site_argument] = dispatch.launch->first_site;
      word[workgroups_argument] = launches_[i].choice.workgroups;
      word[partials_argument] = static_cast<Int>(scratch_address_);
      word[counters_argument] = static_cast<Int>(arguments_address_ + counters_offset_);
      word[probe_argument] = gpu_.adapter.is_software() ? probe_iterations : 0;
    }
    gpu_.copy(device_arguments_.get(), arguments_.data(), {arguments_.size() * sizeof(Int)}, nullptr);
    std::vector<bool> uses_scratch;
    for (const Launch& launch : launches_) uses_scratch.push_back(launch.choice.parts > 1);
    std::vector<bool> barriers = barriers_before(dispatches_, module_.program.kernels, uses_scratch);
    if (barriers != barriers_) discard_recording();
    barriers_ = std::move(barriers);
  }

  void record_dispatch(VkCommandBuffer commands, const Launch& launch) const {
    const Int workgroups = launch.choice.workgroups;
    if (workgroups == 0) return;
    const VkDeviceAddress arguments = arguments_address_ + launch.first_word * sizeof(Int);
    const Int height = (workgroups + max_grid_side - 1) / max_grid_side;
    vk().CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, launch.pipeline);
    vk().CmdPushConstants(commands, gpu_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof arguments, &arguments);
    vk().CmdDispatch(commands, (workgroups + height - 1) / height, height, launch.choice.parts);
  }

  double mean_seconds(std::size_t dispatch, int repeats) {
    update_arguments();
    const auto repeat = [&](VkCommandBuffer commands) {
      for (int i = 0; i < repeats; ++i) {
        if (i > 0) record_compute_barrier(commands);
        record_dispatch(commands, launches_[dispatch]);
      }
    };
    return gpu_.seconds_of(repeat) / repeats;
  }

  double seconds_among_many(std::size_t dispatch) {
    // Below this, the timestamps' own cost would show.
    constexpr double long_enough = 2e-4;
    constexpr int repeats = 16;
    const double once = mean_seconds(dispatch, 1);
    return once >= long_enough ? once : mean_seconds(dispatch, repeats);
  }

  void discard_recording() {
    if (recorded_.handle) gpu_.queue.keep(std::exchange(recorded_, {}).pool);
  }

  const Shaders& module_;
  const Gpu& gpu_;
  std::vector<Dispatch> dispatches_;
  runtime::IndexError* const error_;
  std::vector<Launch> launches_;

  Int scratch_bytes_ = 0;
  VkDeviceAddress scratch_address_ = 0;

  Ints arguments_;  ///< Those of each launch, and then the counters.
  std::size_t counters_offset_ = 0;
  runtime::Memory device_arguments_;
  VkDeviceAddress arguments_address_ = 0;
  bool has_stale_ = true;
  Int heap_generation_ = 0;

  std::vector<bool> barriers_;
  CommandBuffer recorded_;
};

std::unique_ptr<runtime::CommandList> Shaders::record(std::span<const Dispatch> dispatches,
                                                      runtime::IndexError* error) const {
  return std::make_unique<Commands>(*this, dispatches, error);
}

}  // namespace

std::unique_ptr<runtime::Module> Gpu::load(const runtime::Program& program,
                                           const runtime::ModuleSettings& settings) const {
  return std::make_unique<Shaders>(*this, program, settings);
}

}  // namespace ferrule::vulkan
