// Decides which nodes Ferrule claims. The importer is the judge, so no second list of ops can go stale.
#pragma once

#include <optional>

#include "ferrule/ferrule.hpp"
#include "serialize.hpp"

namespace ferrule::ort {

/// For the types that both lay out alike, and so may cross between them.
std::optional<DType> shared_type(abi::ElementType type);

/// Groups of nodes that can each run as one.
std::vector<Nodes> claimed_groups(const OrtGraph* graph, const CompileOptions& options);

}  // namespace ferrule::ort
