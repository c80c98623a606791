#include "runtime/transfers.hpp"

#include <bit>
#include <cstring>

#include "runtime/thread_pool.hpp"

namespace ferrule::runtime {
namespace {

constexpr std::size_t bounce_bytes = 32 << 10;
constexpr std::size_t bounce_alignment = 256;
constexpr std::size_t max_zero_copy_bytes = 256;
// Larger tensors are not worth holding pinned memory for: a driver stages them as fast.
constexpr std::size_t max_staged_bytes = std::size_t{64} << 20;

bool is_on_host(const Tensor& tensor) { return tensor.device() == Device(); }
std::size_t staged_bytes_of(const Tensor& tensor) { return tensor.bytes() <= max_staged_bytes ? tensor.bytes() : 0; }
std::byte* at(const Memory& memory, std::size_t offset) { return static_cast<std::byte*>(memory.get()) + offset; }

/// One core copies far slower than a GPU's link does.
void* copy_on_host(void* to, const void* from, std::size_t bytes, int threads) {
  constexpr Int piece = 256 << 10;
  constexpr int most_ways = 8;
  const auto size = static_cast<Int>(bytes);
  const int ways = static_cast<int>(std::min<Int>({threads, most_ways, size / (2 * piece)}));
  if (ways < 2) return std::memcpy(to, from, bytes);
  const auto copy_pieces = [](const Int* arguments, Int begin, Int end, void*) {
    std::memcpy(reinterpret_cast<void*>(arguments[0] + begin * piece),
                reinterpret_cast<const void*>(arguments[1] + begin * piece),
                std::min(end * piece, arguments[2]) - begin * piece);
  };
  const std::array arguments{address_of(to), address_of(from), size};
  std::array<Counter, most_ways + 1> counters;
  const Work work{copy_pieces, arguments.data(), (size + piece - 1) / piece, 1, ways, counters.data()};
  run_steps({&work, 1}, ways, nullptr, 0);
  return to;
}

}  // namespace

void Transfers::start_run(const Driver& driver, int threads) {
  driver_ = &driver;
  threads_ = threads;
  if (!host_bounce_) host_bounce_ = driver.allocate_pinned(2 * bounce_bytes);
  if (!device_bounce_) device_bounce_ = driver.allocate(bounce_bytes);
  zero_copy_bytes_ = 0;
  has_lent_memory_ = false;
}

std::optional<Tensor> Transfers::zero_copy_output(DType dtype, const Ints& shape) {
  Tensor place(dtype, shape, at(host_bounce_, bounce_bytes + zero_copy_bytes_));
  if (place.bytes() > max_zero_copy_bytes || zero_copy_bytes_ == bounce_bytes) return std::nullopt;
  zero_copy_bytes_ += round_up(place.bytes(), bounce_alignment);
  return place;
}

std::byte* Transfers::reserve(Staging& staging, std::size_t bytes) const {
  if (bytes > staging.bytes) staging = {driver_->allocate_pinned(std::bit_ceil(bytes)), std::bit_ceil(bytes)};
  return at(staging.memory, 0);
}

void Transfers::gather_small_inputs(std::vector<Tensor>& inputs, const std::vector<bool>& is_read,
                                    Stream stream) const {
  std::size_t used = 0;
  for (std::size_t i = 0; Tensor & input : inputs) {
    if (!is_read[i++] || !is_on_host(input) || input.bytes() == 0 || used + input.bytes() > bounce_bytes) continue;
    std::memcpy(at(host_bounce_, used), input.data(), input.bytes());
    input = {input.dtype(), input.shape(), at(device_bounce_, used), nullptr, driver_->device};
    used += round_up(input.bytes(), bounce_alignment);
  }
  driver_->copy(device_bounce_.get(), host_bounce_.get(), {used}, stream);
}

bool Transfers::is_in_place(const Tensor& input) const {
  return !is_on_host(input) && address_of(input.data()) % driver_->alignment == 0;
}

std::vector<Tensor> Transfers::to_device(std::span<const Tensor> given, const std::vector<bool>& is_read,
                                         bool will_wait, Stream stream) {
  std::vector<Tensor> inputs(given.begin(), given.end());
  if (will_wait) gather_small_inputs(inputs, is_read, stream);
  std::size_t staged_bytes = 0;
  for (std::size_t i = 0; const Tensor& input : inputs) {
    if (is_read[i++] && is_on_host(input)) staged_bytes += staged_bytes_of(input);
  }
  std::byte* staging = reserve(inbound_, staged_bytes);
  for (std::size_t i = 0; Tensor & input : inputs) {
    if (!is_read[i++] || input.bytes() == 0 || is_in_place(input)) continue;
    const void* from = input.data();
    has_lent_memory_ |= is_on_host(input);
    if (is_on_host(input) && staged_bytes_of(input) > 0)
      from = copy_on_host(std::exchange(staging, staging + input.bytes()), from, input.bytes(), threads_);
    input = driver_->tensor_on(stream, input.dtype(), input.shape());
    driver_->copy(input.data(), from, {input.bytes()}, stream);
  }
  return inputs;
}

void Transfers::to_host(std::span<const Tensor> outputs, std::span<const Tensor> copies, Stream stream) {
  std::size_t staged_bytes = 0;
  for (const Tensor& output : outputs) staged_bytes += is_on_host(output) ? 0 : staged_bytes_of(output);
  std::byte* staging = reserve(outbound_, staged_bytes);

  std::vector<const void*> arrivals;
  for (const Tensor& output : outputs) {
    void* arrival = copies[arrivals.size()].data();
    if (is_on_host(output)) {
      arrival = output.data();
    } else {
      if (staged_bytes_of(output) > 0) arrival = std::exchange(staging, staging + output.bytes());
      driver_->copy(arrival, output.data(), {output.bytes()}, stream);
    }
    arrivals.push_back(arrival);
  }
  driver_->wait(stream);
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].bytes() > 0 && arrivals[i] != copies[i].data())
      copy_on_host(copies[i].data(), arrivals[i], copies[i].bytes(), threads_);
  }
}

}  // namespace ferrule::runtime
