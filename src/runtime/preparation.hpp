// Work that depends only on params, and so is done again only when one has changed.
#pragma once

#include "base/number.hpp"
#include "runtime/executable.hpp"

namespace ferrule::runtime {

/// `prepare` runs on the host, and `positions` are the params that it takes.
std::unique_ptr<Executable> with_preparation(std::unique_ptr<Executable> run, std::unique_ptr<Executable> prepare,
                                             Ints positions, Transfer transfer, Device device);

}  // namespace ferrule::runtime
