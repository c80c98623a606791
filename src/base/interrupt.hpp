#pragma once

namespace ferrule {

/// Lets this thread's `InterruptScope` throw. It takes a few nanoseconds.
void allow_interrupt();

}  // namespace ferrule
