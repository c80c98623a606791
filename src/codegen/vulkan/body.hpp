// Emits a kernel's body, for the schedules to place in their loops.
#pragma once

#include "codegen/vulkan/collectives.hpp"
#include "kernel/phases.hpp"

namespace ferrule::vulkan {

struct Settings {
  Target target;
  Accuracy accuracy = Accuracy::full;
};

/// A shader that has loaded a kernel's arguments. Workgroups past the last have left.
class KernelShader : public Shader {
 public:
  KernelShader(const lir::Kernel& kernel, const Settings& settings, Int thread_count);

  const Accuracy accuracy;
  Values buffers;
  Values scalars;

  /// workgroup * step, in 32 bits if `limit` leaves room for that.
  Value first_of_workgroup(Int step, Expr limit) const;
  /// Zeros unless `exists`, with no branch: it then reads the zeros among the arguments.
  Values load_or_zeros(const Value& address, int bytes, const Value& exists, Sharing sharing = Sharing::none);
  /// The index as a position below `limit`, or 0. A thread keeps its first failure until it ends.
  Value check(const Value& index, const Value& limit, int site);
  /// The same integer, but the driver cannot know it. NVIDIA's compiler turns a product with the lowest bit of a
  /// 64-bit value into a selection, and gets its condition wrong. So it must not see which bits a mask leaves.
  Value hidden(const Value& mask) const { return mask + convert(unknown_zero_, mask.type); }
  Value last_argument(LastArgument which) { return argument(argument_count_ + which); }
  Schedule finish(Schedule schedule);

 private:
  Value argument(std::size_t number);
  /// See `probe_argument`.
  void probe_loops();

  std::size_t argument_count_;
  Value unknown_zero_;
  Variables failure_;  ///< The fields of an `IndexError`.
};

/// Emits what one thread does for one group of lanes, on demand. It remembers what it has emitted, so each scope works
/// on a copy.
class Body {
 public:
  Body(KernelShader& shader, const lir::Vectorized& body, int lanes = 1)
      : shader_(&shader), body_(&body), lanes_(lanes) {}

  /// A copy in which a coordinate has this value.
  Body with(Expr coordinate, const Value& value) const;
  /// A copy in which the coordinates from `first` on are the row-major position of `offset` in `extents`.
  Body at_offset(const Value& offset, const Exprs& extents, int first) const;

  /// An i32 where its range allows, and otherwise an i64.
  Value index(Expr e, int lane = 0);
  /// Of an axis that the driver keeps below 2^30.
  Value narrow_index(Expr e) { return convert(index(e), DType::i32); }
  /// With `moving`, the offset is two sums, so that the one without that coordinate can be hoisted out of its loop.
  Value address(const lir::Access& access, int lane = 0, Expr moving = 0);
  /// Whether an access passes its guards. A plain 1 if it has none.
  Value exists(const lir::Access& access, int lane = 0);

  Value value(int instruction, int lane = 0);
  /// For each lane.
  Values values(int instruction);
  /// One value for all lanes, or one for each.
  void set(int instruction, Values values) { values_[instruction] = std::move(values); }
  /// `total` with one more term of a reduction.
  Value with_term(const lir::Instruction& reduction, int term, const Value& total, int lane);

  /// Starts the loads that wait for no other value, so that they arrive while the schedule does something else.
  void load_ahead();
  /// Computes what these stores need, so that all can be loaded before the first is stored.
  void prepare(const std::vector<int>& stores);
  void store_all(const std::vector<int>& stores);

 private:
  Value atom(const sym::Atom& atom, int lane);
  Values load(int id);
  Value compute(int id, int lane);
  int stored_value(const lir::Store& store) const;
  void store(const lir::Store& store);
  void combine_atomically(const lir::Store& store, int lane);

  KernelShader* shader_;
  const lir::Vectorized* body_;
  int lanes_;
  sym::AtomMap<Value> coordinates_;
  std::map<int, Values> values_;
};

/// Of conditions that may be a plain 1.
Value both(const Value& a, const Value& b);
/// As `sym::floor_div` has it.
Value floor_quotient(const Value& a, const Value& divisor, bool is_nonnegative);

}  // namespace ferrule::vulkan
