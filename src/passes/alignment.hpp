#pragma once

#include "passes/traits.hpp"

namespace ferrule::passes {

/// Pads the long, odd axes of large products, such as a vocabulary of 50,257. The tensor cores of a GPU are otherwise
/// fed and emptied at a fraction of their rate, which costs more than the copies do.
ir::Graph align_products(const ir::Graph& graph, const Traits& traits);

}  // namespace ferrule::passes
