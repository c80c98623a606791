#pragma once

#include <map>
#include <optional>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/lanes.hpp"
#include "kernel/phases.hpp"

namespace ferrule::cpu {

/// Emits a kernel's body for one group of lanes, on demand. What is the same in every lane stays scalar.
/// It remembers what it has emitted, so each loop or branch works on a copy.
class BodyEmitter {
 public:
  BodyEmitter(Function& f, const lir::Vectorized& body, int lanes) : f_(f), body_(body), lanes_(lanes) {}

  /// A copy in which a coordinate has this value.
  BodyEmitter with(Expr coordinate, const Operand& value) const;
  BodyEmitter with(const Exprs& coordinates, const Operands& values) const;
  /// A copy for another body over the same coordinates.
  BodyEmitter for_body(const lir::Vectorized& other) const;
  /// A copy in which only the first `count` lanes exist.
  BodyEmitter with_lanes(const Operand& count) const;
  const std::optional<Operand>& mask() const { return mask_; }

  Operand index(Expr e);
  /// Whether none is negative. Nothing if there are no guards.
  std::optional<Operand> passes(const Exprs& guards);
  Operand value(int instruction);
  void set(int instruction, const Operand& value) { values_[instruction] = value; }
  /// `total` with one more term of a reduction or a scan. That of a sum may be wider than its terms.
  Operand accumulate(int reduction, const Operand& total);
  /// The running results of a scan along the lanes, which goes on from `total`.
  Operand scan_lanes(int scan, const Operand& total);
  /// What `store` would write, for each lane.
  Operand stored_lanes(const lir::Store& store);
  void store(const lir::Store& store);
  /// For a kernel that has one.
  void store() { store(body_.kernel.only_store()); }

  /// Of the first lane's element.
  Operand address(const lir::Access& access);
  /// For a stream of `length` elements of up to 4 bytes, which are all guarded alike.
  Operand address_or_zeros(const lir::Access& access, Expr length);

 private:
  Operand atom(const sym::Atom& atom);
  Operand divide(const sym::Atom& division);
  Operand load(const lir::Instruction& instruction);
  /// For lanes that are not simply neighbours in memory.
  Operand load_spread(const lir::Access& access, const std::optional<Operand>& exists);
  Operand load_pattern(const lir::Access& access, const LanePattern& pattern, const Operand& mask);
  /// Whether the lanes turn out to be neighbours. Nothing if they never are, or it is not quick to tell.
  std::optional<Operand> is_one_run(const lir::Access& access);
  Operand add_term(const lir::Instruction& reduction, int term, const Operand& total);
  void combine_lanes(const lir::Store& store);
  Operand check(const lir::Instruction& instruction);
  Operand scattered_addresses(const lir::Access& access);
  std::optional<Operand> both(const std::optional<Operand>& a, const std::optional<Operand>& b);
  int first_size() const { return static_cast<int>(body_.kernel.buffers.size()); }

  Function& f_;
  const lir::Vectorized& body_;
  int lanes_;
  std::optional<Operand> mask_;
  sym::AtomMap<Operand> atoms_;
  std::map<int, Operand> values_;
};

}  // namespace ferrule::cpu
