// The passes on kernels. `compiler/pipeline.cpp` has their order.
#pragma once

#include "kernel/task.hpp"

namespace ferrule::lir {

/// Where products that `takes_prologue` accepts are the only readers of a light kernel's result, each computes that
/// itself, as its prologue.
void absorb_prologues(TaskList& list, const FusionRules& rules,
                      const std::function<bool(const Kernel&)>& takes_prologue);

/// Removes each launch that only copies a buffer, where the two buffers can be one. This is what makes a scatter into
/// a state, or an elementwise update of it, happen in place while the graph stays pure.
void remove_copies(TaskList& list, bool overwrites_states);

/// Has a row kernel write over an operand that nothing else needs any more, as a gradient of logits can.
void overwrite_spent_rows(TaskList& list);

/// Pairs outputs with those of the `donated` inputs that have their type, and that nothing needs once they are written.
void find_donors(TaskList& list, const std::vector<std::string>& donated);

/// A carried value that cannot be updated in place alternates between two buffers, and so needs no copy either.
void double_buffer_carried(TaskList& list);

/// Makes one kernel with several stores of neighbours that walk the same elements in the same order: a sum and its
/// norm, a maximum and its index, or the moments and the weights of an optimizer.
void merge_kernels(TaskList& list, const FusionRules& rules);

/// Has one launch do the work of small elementwise kernels that do not depend on each other.
void batch_launches(TaskList& list, const FusionRules& rules);

/// Moves the checks of indices to the first launches, if all of them can go there.
void check_indices_early(TaskList& list);

/// Where many launches differ only in where their accesses start, as the pieces of a long concatenation do, turns those
/// starts into arguments. A few launches keep theirs as numbers, which makes for better code.
void share_offsets(TaskList& list);

}  // namespace ferrule::lir
