// Prints how a block of a product with few rows computes those rows, for `matvec.cuh`.
//
// Each thread has groups of 8 elements, and holds their values in registers from one reduction to the next. Spare
// threads repeat the last group, since they must take part in the reductions.
#include "codegen/cuda/schedules.hpp"

namespace ferrule::cuda {
namespace {

using enum lir::Product::Axis;
using lir::Instruction;

constexpr int lanes = 8;

class ProloguePrinter {
 public:
  ProloguePrinter(Code& code, const lir::Kernel& product, int threads)
      : code_(code),
        kernel_(prologue_of(product)),
        body_(lir::vectorize(kernel_, depth_axis, lanes)),
        phases_(lir::phases_of(kernel_)),
        threads_(threads),
        groups_(*body_.kernel.extents[depth_axis].constant()) {}

  void print(Int rows) {
    code_.add("template <class Wait, class Keep>");
    code_.add("DEVICE void compute_rows(Wait wait, Keep keep) const {");
    std::vector<BodyPrinter> groups;
    for (Int first = 0; first < groups_; first += threads_) {
      const std::string number = fmt::format("min(int(threadIdx.x) + {}, {})", first, groups_ - 1);
      groups.push_back(BodyPrinter(code_, body_, lanes).with(body_.group, number, true));
      load_constants(groups.back());
    }
    code_.add("wait();");
    for (Int row = 0; row < rows; ++row) print_row(row, groups);
    code_.add("}");
  }

 private:
  /// These need not wait for the kernel before.
  void load_constants(BodyPrinter& group) const {
    for (int id = 0; const Instruction& instruction : kernel_.body) {
      const bool is_constant =
          instruction.kind == Instruction::Kind::load && kernel_.constant_bytes[instruction.access.buffer] > 0;
      if (is_constant && !instruction.access.offset.depends_on(kernel_.coordinate(row_axis))) group.value(id);
      ++id;
    }
  }

  std::string exists(std::size_t round) const {
    const Int left = groups_ - static_cast<Int>(round) * threads_;
    return left >= threads_ ? "true" : fmt::format("threadIdx.x < {}", left);
  }

  void print_row(Int row, const std::vector<BodyPrinter>& shared) {
    std::vector<BodyPrinter> groups;
    for (const BodyPrinter& group : shared)
      groups.push_back(group.with(kernel_.coordinate(row_axis), fmt::format("(first_row() + {})", row), true));
    // All loads are in flight before the first is needed.
    for (BodyPrinter& group : groups) {
      for (int id = 0; id < std::ssize(kernel_.body); ++id) {
        if (kernel_.body[id].kind == Instruction::Kind::load) group.value(id);
      }
    }
    for (const std::vector<int>& reductions : phases_.reductions) {
      for (const int id : reductions) print_reduction(id, groups);
    }
    for (std::size_t round = 0; BodyPrinter & group : groups) {
      const std::string value = group.value(static_cast<int>(kernel_.body.size()) - 1);
      const std::string values = code_.fresh_name();
      code_.line("f32 {}[{}];", values, lanes);
      group.each_lane(fmt::format("{}[lane] = {};", values, value));
      code_.line("keep({}, (int(threadIdx.x) + {}) * {}, {}, {});", row, round * threads_, lanes, values,
                 exists(round));
      ++round;
    }
  }

  void print_reduction(int id, std::vector<BodyPrinter>& groups) {
    const Instruction& reduction = kernel_.body[id];
    const auto combined = [&](const std::string& a, const std::string& b) {
      return operation(reduction.op, reduction.dtype, reduction.dtype, {a, b});
    };
    const std::string total = code_.fresh_name();
    code_.line("{} {} = {};", register_type(reduction.dtype), total,
               literal(identity_of(reduction.op, reduction.dtype), reduction.dtype));
    for (std::size_t round = 0; BodyPrinter & group : groups) {
      const std::string term = group.value(reduction.operands.front());
      group.each_lane(fmt::format("if ({}) {} = {};", exists(round++), total, combined(total, term)));
    }
    code_.line("{0} = across_row<{1}>({0}, [](auto a, auto b) {{ return {2}; }});", total, threads_,
               combined("a", "b"));
    for (BodyPrinter& group : groups) group.set(id, total);
  }

  Code& code_;
  const lir::Kernel kernel_;
  const lir::Vectorized body_;
  const lir::Phases phases_;
  const int threads_;
  const Int groups_;
};

}  // namespace

void print_prologue(Code& code, const lir::Kernel& kernel, Int rows, int threads) {
  ProloguePrinter(code, kernel, threads).print(rows);
}

}  // namespace ferrule::cuda
