// The schedules of `ops/algorithms.hpp`, and how they read their operands.
#pragma once

#include "codegen/cpu/schedules.hpp"
#include "kernel/algorithm.hpp"

namespace ferrule::cpu {

Schedule schedule_algorithm(const lir::Kernel& kernel, const Target& target);

Schedule schedule_sort_runs(const lir::Kernel& kernel, const Target& target);
Schedule schedule_merge_runs(const lir::Kernel& kernel, const Target& target);
Schedule schedule_pack_flags(const lir::Kernel& kernel, const Target& target);
Schedule schedule_flag_offsets(const lir::Kernel& kernel, const Target& target);
Schedule schedule_suppress(const lir::Kernel& kernel, const Target& target);
Schedule schedule_fft(const lir::Kernel& kernel, const Target& target);
Schedule schedule_forest(const lir::Kernel& kernel, const Target& target);

/// Computes operands at a position, which has one entry for each of their axes.
class OperandReader {
 public:
  enum class Start : std::uint8_t { aligned, anywhere };

  /// One element at a time.
  OperandReader(Function& f, const lir::Kernel& kernel);
  /// Vectors along `axis`. Aligned ones start at a multiple of `lanes`.
  OperandReader(Function& f, const lir::Kernel& kernel, int axis, int lanes, Start start = Start::aligned);

  Operand read(int operand, const Operands& position) const { return read_all({operand}, position).front(); }
  /// With `count`, which must be positive, lanes from there on read nothing and hold anything.
  Operands read_all(const std::vector<int>& operands, const Operands& position,
                    const std::optional<Operand>& count = std::nullopt) const;

  /// Where the first load that streams through memory reads. The position need not exist.
  std::optional<Operand> source(const Operands& position) const;

  /// An expression of the kernel's parameters.
  Operand size(Expr e) const { return BodyEmitter(f_, body_, lanes_).index(e); }
  /// The position of a task along `extents`.
  Operands split(const Operand& task, const Exprs& extents) const;
  /// The address of an element of the result.
  Operand result(const Operand& offset) const;

 private:
  BodyEmitter emitter_at(Operands position) const;
  Operands compute(BodyEmitter emitter, const std::vector<int>& operands) const;
  void load_alternate_elements(BodyEmitter& emitter) const;

  Function& f_;
  const lir::Kernel& kernel_;
  const std::optional<int> axis_;
  const int lanes_;
  const Start start_;
  const lir::Vectorized body_;
};

/// Which lanes are among the first `count`.
Operand first_lanes(Function& f, const Operand& count, int lanes);
void store_first(Function& f, const Operand& lanes, const Operand& count, const Operand& to);
/// Calls `visit` with the number of each bit that is set, from the lowest.
void for_each_bit(Function& f, const Operand& bits, const std::function<void(const Operand&)>& visit);
/// An i64 with a bit for each lane.
Operand bits_of_lanes(Function& f, const Operand& flags);
/// Of a positive i64.
Operand floor_log2(Function& f, const Operand& x);

}  // namespace ferrule::cpu
