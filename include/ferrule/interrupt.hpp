#pragma once

#include "ferrule/export.hpp"

namespace ferrule {

/// While it lives, compiles and loops on this thread call `check` about twenty times a second. Whatever that throws
/// ends them, and leaves models usable.
class FERRULE_API InterruptScope {
 public:
  explicit InterruptScope(void (*check)());
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  void (*outer_)();
};

}  // namespace ferrule
