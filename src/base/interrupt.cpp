#include "base/interrupt.hpp"

#include <cstdint>
#include <ctime>
#include <utility>

#include "ferrule/interrupt.hpp"

namespace ferrule {
namespace {

constexpr std::int64_t check_milliseconds = 50;

thread_local void (*interrupt_check)() = nullptr;
thread_local std::int64_t last_check = 0;

}  // namespace

InterruptScope::InterruptScope(void (*check)()) : outer_(std::exchange(interrupt_check, check)) {}
InterruptScope::~InterruptScope() { interrupt_check = outer_; }

void allow_interrupt() {
  if (!interrupt_check) return;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const std::int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (now - last_check < check_milliseconds) return;
  last_check = now;
  interrupt_check();
}

}  // namespace ferrule
