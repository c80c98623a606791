// Losses and metrics. Each is a sum and a count, so that batches of any size and from any process weigh right.
#pragma once

#include "ferrule/train.hpp"
#include "train/program.hpp"

namespace ferrule::train {

struct Tally {
  ir::Value sum;
  ir::Value count;  ///< i64
};

/// `target` may be null.
using Tallier = std::function<Tally(Draft&, ir::Value output, ir::Value target)>;

struct Measures {
  /// Throws `OptionError` for an unknown loss.
  explicit Measures(const TrainerOptions& options);

  Tallier loss;
  /// The user's, and the one that usually goes with the loss.
  std::map<std::string, Tallier> metrics;
};

/// The type under which a program takes this target. It shares the output's symbols wherever their sizes agree, so one
/// program serves every batch.
ir::Type target_type(const Tensor& target, const ir::Shape& output, const ir::Sizes& sizes);

}  // namespace ferrule::train
