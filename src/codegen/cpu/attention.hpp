// What the two schedules of attention share.
#pragma once

#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {

/// The keys that masks leave to any of these heads and queries, in whole blocks. `plain` emits the body unvectorised.
Run seen_keys(Function& f, const BodyEmitter& plain, const lir::Kernel& kernel, const Run& heads, const Run& queries,
              int block);

Operand start_of_row(const BodyEmitter& plain, const lir::Kernel& kernel, const lir::Attention::Operand& operand,
                     const Operand& head, const Operand& row);
/// A vector from a row of `width` elements, with zeros past its end.
Operand load_within(Function& f, Type type, const Operand& row, const Operand& column, int width);
/// The same, as f32.
Operand load_floats(Function& f, DType stored, const Operand& row, const Operand& column, int width);

/// What to take from each logit before it is exponentiated, and then what to multiply the weighted values by.
Operand shift_for(Function& f, const lir::Attention& attention, const Operand& peak);
Operand inverse_of_total(Function& f, const Operand& total);
Operand normalized(Function& f, const lir::Attention& attention, const Operand& sum, const Operand& inverse);

/// Emits the schedule for few queries into `f`, and gives all of it but the text.
Schedule emit_few_queries(Function& f, const lir::Kernel& kernel);

}  // namespace ferrule::cpu
