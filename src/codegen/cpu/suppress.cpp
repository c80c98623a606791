// Greedy non-maximum suppression. A task has one class of one image, and walks its boxes in order.
//
// The boxes that it has kept lie in scratch memory by coordinate, so a candidate is compared with a vector of them at
// once, until one covers it. A matrix of all overlaps would mostly hold pairs of which neither box is kept.
#include "codegen/cpu/algorithms.hpp"

namespace ferrule::cpu {
namespace {

enum Input : std::uint8_t { corner = 0, opposite_corner = 2, count = 4, limit, threshold };
enum Field : std::uint8_t { low = 0, high = 2, area = 4, fields };
constexpr Int cycles_per_box = 100;

class SuppressSchedule {
 public:
  SuppressSchedule(const lir::Kernel& kernel, const Target& target)
      : kernel_(kernel), f_(target), reader_(f_, kernel), lanes_(target.lanes) {}

  Schedule build() {
    const Exprs tasks{kernel_.extents[0], kernel_.extents[1]};
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) { suppress_row(task, reader_.split(task, tasks)); });
    const Expr boxes = row_length(kernel_);
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(tasks),
            .cycles_per_task = boxes * cycles_per_box,
            .scratch_bytes = sym::round_up(boxes, lanes_) * Int{fields} * f32.bytes()};
  }

 private:
  // As `std::min` and `std::max` treat NaN.
  Operand lesser(const Operand& a, const Operand& b) { return f_.select(f_.compare("fcmp olt", b, a), b, a); }
  Operand greater(const Operand& a, const Operand& b) { return f_.select(f_.compare("fcmp olt", a, b), b, a); }

  Operands box_at(const Operands& position) {
    Operands box(fields);
    Operands sides;
    for (const int axis : {0, 1}) {
      const Operands ends = reader_.read_all({corner + axis, opposite_corner + axis}, position);
      const Operand is_flipped = f_.compare("fcmp olt", ends[1], ends[0]);
      box[low + axis] = f_.select(is_flipped, ends[1], ends[0]);
      box[high + axis] = f_.select(is_flipped, ends[0], ends[1]);
      sides.push_back(f_.binary("fsub", box[high + axis], box[low + axis]));
    }
    box[area] = f_.binary("fmul", sides[0], sides[1]);
    return box;
  }

  /// Each vector of boxes has its fields side by side.
  Operand field_of(const Operand& box, int field) {
    const Operand lane = f_.binary("and", box, lanes_ - 1);
    return f_.address(f_.scratch, f32, f_.add(f_.add(f_.mul(f_.sub(box, lane), int{fields}), lane), field * lanes_));
  }

  /// With the kept boxes from `first` on.
  Operand overlaps(const Operands& box, const Operand& first) {
    const auto kept = [&](int field) { return f_.load(f32.times(lanes_), field_of(first, field)); };
    Operands sides;
    for (const int axis : {0, 1}) {
      const Operand end = lesser(box[high + axis], kept(high + axis));
      sides.push_back(greater(f_.binary("fsub", end, greater(box[low + axis], kept(low + axis))), real(0)));
    }
    const Operand shared = f_.binary("fmul", sides[0], sides[1]);
    const Operand together = f_.binary("fsub", f_.binary("fadd", box[area], kept(area)), shared);
    return f_.select(f_.compare("fcmp ogt", shared, real(0)), f_.binary("fdiv", shared, together), real(0));
  }

  Operand is_covered(const Operands& box, const Operand& kept, const Operand& most_overlap) {
    const Variable first = f_.variable(0);
    const Variable covering = f_.variable(0);
    f_.loop_while(
        [&] { return f_.binary("and", f_.less(f_.get(first), kept), f_.compare("icmp eq", f_.get(covering), 0)); },
        [&] {
          const Operand covers = f_.compare("fcmp ogt", overlaps(box, f_.get(first)), most_overlap);
          const Operand exists = first_lanes(f_, f_.sub(kept, f_.get(first)), lanes_);
          f_.set(covering, bits_of_lanes(f_, f_.binary("and", covers, exists)));
          f_.set(first, f_.add(f_.get(first), lanes_));
        });
    return f_.compare("icmp ne", f_.get(covering), 0);
  }

  void keep(const Operands& box, const Operand& slot) {
    for (int field = 0; field < fields; ++field) {
      // What an earlier kernel left in the other lanes may be subnormal, and so slow.
      f_.when(f_.compare("icmp eq", f_.binary("and", slot, lanes_ - 1), 0),
              [&] { f_.store(real(0, f32.times(lanes_)), field_of(slot, field)); });
      f_.store(box[field], field_of(slot, field));
    }
  }

  void suppress_row(const Operand& number, const Operands& row) {
    const Operand length = reader_.size(row_length(kernel_));
    const Operand to = reader_.result(f_.mul(number, length));
    const auto of_row = [&](Input input) { return reader_.read(input, joined(row, {0})); };
    const Operand candidates = f_.min(of_row(count), length);
    const Operand most_kept = of_row(limit);
    const Operand most_overlap = of_row(threshold);
    const Variable next = f_.variable(0);
    const Variable kept = f_.variable(0);
    f_.loop_while([&] { return f_.binary("and", f_.less(f_.get(next), candidates), f_.less(f_.get(kept), most_kept)); },
                  [&] {
                    const Operand candidate = f_.get(next);
                    const Operand slot = f_.get(kept);
                    const Operands box = box_at(joined(row, {candidate}));
                    f_.when(f_.binary("xor", is_covered(box, slot, most_overlap), integer(1, i1)), [&] {
                      keep(box, slot);
                      f_.store(candidate, f_.address(to, i64, slot));
                      f_.set(kept, f_.add(slot, 1));
                    });
                    f_.set(next, f_.add(candidate, 1));
                  });
    f_.loop(f_.get(kept), length, 1, [&](const Operand& slot) { f_.store(-1, f_.address(to, i64, slot)); });
  }

  const lir::Kernel& kernel_;
  Function f_;
  const OperandReader reader_;
  const int lanes_;
};

}  // namespace

Schedule schedule_suppress(const lir::Kernel& kernel, const Target& target) {
  return SuppressSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
