// What any GPU's code for a kernel's body depends on. A thread has a group of lanes, which it loads and stores as one.
#pragma once

#include "kernel/phases.hpp"

namespace ferrule::gpu {

/// The most lanes that divide the axis, and keep the narrowest buffer's accesses within 16 bytes.
int lanes_for(const lir::Kernel& kernel, std::optional<int> axis);
/// Whether the lanes of an access are one aligned piece of memory.
bool is_packed(const lir::Vectorized& body, int lanes, const lir::Access& access);

inline bool fits_int(Expr e) { return e.range().low > INT32_MIN && e.range().high <= INT32_MAX; }
/// The part of a sum that changes with `leaf`.
Expr terms_with(Expr e, Expr leaf);

/// Whether a reduction's step is a multiply-add.
bool adds_product(const lir::Instruction& reduction, const lir::Instruction& term);
/// Whether a store's value is a cast that the store would repeat.
bool rounds_twice(const lir::Kernel& kernel, const lir::Store& store);

}  // namespace ferrule::gpu
