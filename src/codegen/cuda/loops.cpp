// Elementwise kernels and reductions, in the forms that `gpu/loops.hpp` chooses.
#include "codegen/gpu/loops.hpp"

#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction;
using lir::Kernel;

constexpr int block_threads = 256;
constexpr Int max_short_kernel_elements = 16 << 10;
constexpr Int max_row_threads = 1024;
constexpr Int max_unrolled_instructions = 1024;
constexpr int batched_elements = 16;
// Of the square that a block transposes. Two of them in f32 fit in the shared memory that every kernel may have.
constexpr int square_side = 64;

class LoopSchedule {
 public:
  explicit LoopSchedule(const gpu::LoopForm& form)
      : form_(form),
        kernel_(form.kernel),
        axis_(form.axis),
        lanes_(form.lanes),
        body_(lir::vectorize(kernel_, axis_, lanes_)),
        phases_(lir::phases_of(kernel_)),
        outer_(ir::part(body_.kernel.extents, 0, kernel_.outer_axes)),
        inner_(ir::part(body_.kernel.extents, kernel_.outer_axes, kernel_.axes())) {}

  Schedule build() {
    code_.add("#include \"prelude.cuh\"");
    open_problem(code_, kernel_, lanes_);
    code_.add("DEVICE void run() const {");
    code_.line("wait_for_previous_kernel({});",
               sym::product(kernel_.extents).range().high <= max_short_kernel_elements);
    Schedule schedule;
    if (shares_rows(form_)) {
      schedule = share_rows();
    } else {
      const gpu::Crossing crossing = crossing_of(form_);
      schedule = crossing.loads.empty() ? one_thread_each() : through_shared_memory(crossing);
    }
    code_.add("}");
    close_problem(code_, kernel_, schedule.threads, 1, "problem.run();");
    schedule.source = code_.text();
    return schedule;
  }

 private:
  /// A thread's part of a reduction, for each lane.
  struct Total {
    std::string name;
    std::string lost;  ///< If it is a long sum: what it has lost to rounding, as in Kahan summation.
  };

  Total start_total(int id, Expr terms) {
    const Instruction& reduction = kernel_.body[id];
    Total total{code_.fresh_name()};
    code_.line("{} {}[{}];", register_type(reduction.dtype), total.name, lanes_);
    BodyPrinter(code_, body_, lanes_)
        .each_lane(fmt::format("{}[lane] = {};", total.name,
                               literal(identity_of(reduction.op, reduction.dtype), reduction.dtype)));
    if (is_long_sum(reduction, terms)) {
      total.lost = code_.fresh_name();
      code_.line("f32 {}[{}] = {{}};", total.lost, lanes_);
    }
    return total;
  }

  void accumulate(BodyPrinter& printer, int id, const Total& total, const std::string& condition) {
    const Instruction& reduction = kernel_.body[id];
    const std::string old = total.name + "[lane]";
    for (const int term : reduction.operands) {
      const std::string next =
          total.lost.empty() ? printer.with_term(reduction, term, old)
                             : fmt::format("add_compensated({}, {}, {}[lane])", old, printer.value(term), total.lost);
      printer.each_lane(fmt::format("{}{} = {};", condition, old, next));
    }
  }

  void print_shared_values(BodyPrinter& printer, std::size_t level) {
    for (const int id : lir::row_values(kernel_, phases_, level)) printer.value(id);
  }

  /// Where a walk for these reductions ends.
  std::string end_of(BodyPrinter& row, const std::vector<int>& reductions) {
    std::string furthest;
    for (const int id : gpu::bounds_of(body_, reductions))
      furthest = furthest.empty() ? row.value(id) : fmt::format("max({}, {})", furthest, row.value(id));
    const std::string count = row.index(sym::product(inner_));
    return furthest.empty() ? count : fmt::format("min(i64({}), i64({}))", furthest, count);
  }

  void walk_alone(BodyPrinter outside, const std::vector<int>& reductions,
                  const std::function<void(BodyPrinter&)>& visit) {
    const Expr count = sym::product(inner_);
    const std::string name = code_.fresh_name();
    const Int size = std::ssize(kernel_.body) * lanes_;
    const Int most_unrolled = std::clamp<Int>(max_unrolled_instructions / size, 1, gpu::max_unrolled_taps);
    const Int unrolled = count.range().high <= most_unrolled ? most_unrolled : std::min<Int>(most_unrolled, 8);
    code_.line("_Pragma(\"unroll {0}\") for ({1} {2} = 0; {2} < {3}; ++{2}) {{", unrolled,
               count.range().high <= INT32_MAX ? "int" : "i64", name, end_of(outside, reductions));
    BodyPrinter inside = outside.at_offset(name, inner_, kernel_.outer_axes);
    visit(inside);
    code_.add("}");
  }

  void compute_alone(BodyPrinter printer) {
    for (std::size_t level = 0; level < phases_.reductions.size(); ++level) {
      print_shared_values(printer, level);
      std::map<int, Total> totals;
      for (const int id : phases_.reductions[level]) totals[id] = start_total(id, sym::product(inner_));
      walk_alone(printer, phases_.reductions[level], [&](BodyPrinter& inside) {
        for (const auto& [id, total] : totals) accumulate(inside, id, total, "");
      });
      for (const auto& [id, total] : totals) printer.set(id, total.name + (lanes_ == 1 ? "[0]" : "[lane]"));
    }
    print_shared_values(printer, phases_.reductions.size());
    if (!phases_.inner_stores.empty())
      walk_alone(printer, {}, [&](BodyPrinter& inside) { inside.store_all(phases_.inner_stores); });
    printer.store_all(phases_.outer_stores);
  }

  /// Positions of some axes that lie `step` apart, from `first` on. All are computed before the first is stored.
  struct Batch {
    std::string first;
    std::string end;
    Int size;
    Int step;
  };

  void store_batch(const BodyPrinter& printer, const Batch& batch, bool is_inner) {
    const std::vector<int>& stores = is_inner ? phases_.inner_stores : phases_.outer_stores;
    std::vector<std::pair<BodyPrinter, std::map<int, std::string>>> items;
    for (Int i = 0; i < batch.size; ++i) {
      const std::string at = fmt::format("({0} + {1} < {2} ? {0} + {1} : {0})", batch.first, i * batch.step, batch.end);
      BodyPrinter item =
          is_inner ? printer.at_offset(at, inner_, kernel_.outer_axes) : printer.at_offset(at, outer_, 0);
      std::map<int, std::string> results;
      for (const int store : stores) results[store] = item.result(store);
      items.emplace_back(item, results);
    }
    for (Int i = 0; auto& [item, results] : items) {
      code_.line("if ({} + {} < {}) {{", batch.first, i++ * batch.step, batch.end);
      for (const auto& [store, result] : results) item.store(result, store);
      code_.add("}");
    }
  }

  Schedule one_thread_each() {
    BodyPrinter printer(code_, body_, lanes_);
    const Expr count = sym::product(outer_);
    // Narrow accesses reach the memory's speed only with several in flight.
    const int each = kernel_.is<lir::Elementwise>() && lanes_ < 4 && count.range().high > block_threads ? 4 : 1;
    const int threads = kernel_.is<lir::Elementwise>() ? block_threads : block_threads / 2;
    code_.line("const i64 first = blockIdx.x * i64({}) + threadIdx.x, count = {};", threads * each,
               printer.index(count));
    code_.add("if (first >= count) return;");
    if (each == 1) compute_alone(printer.at_offset("first", outer_, 0));
    if (each > 1) store_batch(printer, {"first", "count", each, threads}, false);
    return {.blocks = sym::ceil_div(count, threads * each), .threads = threads};
  }

  /// Opens a loop over the block's square, in which a thread has lanes from `near` along `along`, at `far` along
  /// `other`.
  BodyPrinter walk_square(const lir::Vectorized& body, int lanes, int along, int other) {
    const int groups = square_side / lanes;
    code_.line("UNROLLED for (int first = 0; first < {}; first += {}) {{", square_side * groups, block_threads);
    code_.line("const int near = (first + threadIdx.x) % {0} * {1}, far = (first + threadIdx.x) / {0};", groups, lanes);
    std::optional<BodyPrinter> printer(BodyPrinter(code_, body, lanes));
    code_.add("bool exists = true;");
    for (int axis = 0; axis < std::ssize(outer_); ++axis) {
      const std::string wanted = axis == along   ? fmt::format("t{} * {} + near / {}", axis, groups, lanes)
                                 : axis == other ? fmt::format("t{} * {} + far", axis, square_side)
                                                 : fmt::format("t{}", axis);
      code_.line("const i64 c{} = min({}, i64({}) - 1);", axis, wanted, printer->index(body.kernel.extents[axis]));
      code_.line("exists &= c{} == {};", axis, wanted);
      printer.emplace(printer->with(sym::coordinate(axis, body.kernel.extents[axis]), fmt::format("c{}", axis)));
    }
    return *printer;
  }

  // A block reads a square along one axis and writes it along the other, so that both move whole cache lines.
  Schedule through_shared_memory(const gpu::Crossing& crossing) {
    const auto& [across, loads] = crossing;
    Exprs squares = kernel_.extents;
    for (const int axis : {across, *axis_}) squares[axis] = sym::ceil_div(squares[axis], square_side);
    BodyPrinter square = BodyPrinter(code_, body_, lanes_).at_offset("blockIdx.x", squares, 0);
    for (int axis = 0; axis < std::ssize(squares); ++axis) {
      code_.line("const i64 t{} = {};", axis, square.index(sym::coordinate(axis, squares[axis])));
    }
    for (const int id : loads) {
      code_.line("__shared__ {} square{}[{}][{}];", register_type(kernel_.body[id].dtype), id, square_side,
                 square_side + 1);
    }
    const int turned_lanes = lanes_for(kernel_, across);
    const lir::Vectorized turned = lir::vectorize(kernel_, across, turned_lanes);
    BodyPrinter reader = walk_square(turned, turned_lanes, across, *axis_);
    for (const int id : loads) reader.each_lane(fmt::format("square{}[far][near + lane] = {};", id, reader.value(id)));
    code_.add("}");
    code_.add("__syncthreads();");
    BodyPrinter writer = walk_square(body_, lanes_, *axis_, across);
    code_.add("if (!exists) continue;");
    for (const int id : loads) writer.set(id, fmt::format("square{}[near{}][far]", id, lanes_ == 1 ? "" : " + lane"));
    writer.store_all(phases_.outer_stores);
    code_.add("}");
    return {.blocks = sym::product(squares), .threads = block_threads};
  }

  /// Calls `visit` for each group of the row that this thread has, with a condition for whether it exists.
  void walk_shared(BodyPrinter& row, std::vector<BodyPrinter>& held, Int threads, const std::vector<int>& reductions,
                   const std::function<void(BodyPrinter&, const std::string&)>& visit) {
    const Expr count = sym::product(inner_);
    for (Int i = 0; i < std::ssize(held); ++i) {
      visit(held[i],
            (i + 1) * threads <= *count.constant() ? "" : fmt::format("if (member + {} < {}) ", i * threads, count));
    }
    if (!held.empty()) return;
    // Narrow loads reach the memory's speed only with more in flight.
    code_.line("_Pragma(\"unroll {}\") for ({} at = member; at < {}; at += {}) {{", lanes_ == 1 ? 16 : 4,
               count.range().high < INT32_MAX / 2 ? "int" : "i64", end_of(row, reductions), threads);
    BodyPrinter inside = row.at_offset("at", inner_, kernel_.outer_axes);
    visit(inside, "");
    code_.add("}");
  }

  // A compiler moves no load above a store, so each turn computes several groups before it stores the first.
  void store_in_batches(BodyPrinter& row, Int threads) {
    const Expr count = sym::product(inner_);
    const Int batch = std::clamp<Int>(max_unrolled_instructions / std::ssize(kernel_.body) / lanes_, 1,
                                      std::max(batched_elements / lanes_, 2));
    code_.line("_Pragma(\"unroll 1\") for ({} at = member, end = {}; at < end; at += {}) {{",
               count.range().high < INT32_MAX / 2 ? "int" : "i64", row.index(count), batch * threads);
    store_batch(row, {"at", "end", batch, threads}, true);
    code_.add("}");
  }

  Schedule share_rows() {
    const auto [threads, abreast, rows_per_block, is_held, lanes_are_inner] =
        row_sharing_of(form_, outer_, inner_, max_row_threads);
    const auto groups = sym::product(inner_).constant();
    const Expr rows = sym::product(outer_);

    // Spare threads repeat the last row, since they must take part in the shuffles.
    BodyPrinter sizes(code_, body_, lanes_);
    code_.line("const int member = threadIdx.x / {} % {};", abreast, threads);
    code_.line("const i64 row = blockIdx.x * i64({0}) + threadIdx.x / {1} * {2} + threadIdx.x % {2}, rows = {3};",
               rows_per_block, threads * abreast, abreast, sizes.index(rows));
    BodyPrinter row = sizes.at_offset("min(row, rows - 1)", outer_, 0);
    print_shared_values(row, 0);
    std::vector<BodyPrinter> held;
    for (Int first = 0; is_held && first < *groups; first += threads) {
      held.push_back(
          row.at_offset(fmt::format("min(member + {}, {})", first, *groups - 1), inner_, kernel_.outer_axes));
    }
    for (std::size_t level = 0; level < phases_.reductions.size(); ++level) {
      std::map<int, Total> totals;
      for (const int id : phases_.reductions[level])
        totals[id] = start_total(id, sym::ceil_div(sym::product(inner_), threads));
      walk_shared(row, held, threads, phases_.reductions[level], [&](BodyPrinter& group, const std::string& condition) {
        for (const auto& [id, total] : totals) accumulate(group, id, total, condition);
      });
      for (const auto& [id, part] : totals) {
        const std::string& total = part.name;
        const Instruction& reduction = kernel_.body[id];
        const auto combined = [&](const std::string& a, const std::string& b) {
          return operation(reduction.op, reduction.dtype, reduction.dtype, {a, b});
        };
        if (lanes_are_inner)
          row.each_lane(fmt::format("if (lane > 0) {}[0] = {};", total, combined(total + "[0]", total + "[lane]")));
        if (!lanes_are_inner && threads * abreast > 32)
          code_.line("UNROLLED for (int lane = 0; lane < {}; ++lane, __syncthreads())", lanes_);
        if (!lanes_are_inner && threads * abreast <= 32)
          code_.line("UNROLLED for (int lane = 0; lane < {}; ++lane)", lanes_);
        const std::string mine = total + (lanes_are_inner ? "[0]" : "[lane]");
        code_.line("{0} = across_row<{1}, {2}>({0}, [](auto a, auto b) {{ return {3}; }});", mine, threads, abreast,
                   combined("a", "b"));
        row.set(id, lanes_ == 1 ? total + "[0]" : mine);
      }
      print_shared_values(row, level + 1);
      for (int id = 0; id < std::ssize(kernel_.body); ++id) {
        if (phases_.is_inner[id] || phases_.level[id] != static_cast<int>(level) + 1) continue;
        for (BodyPrinter& group : held) group.set(id, row.value(id));
      }
    }

    code_.add("if (row >= rows) return;");
    if (!phases_.inner_stores.empty() && held.empty()) store_in_batches(row, threads);
    if (!phases_.inner_stores.empty() && !held.empty()) {
      for (BodyPrinter& group : held) {
        for (const int store : phases_.inner_stores) group.value(kernel_.stores[store].value);
      }
      walk_shared(row, held, threads, {}, [&](BodyPrinter& group, const std::string& condition) {
        code_.add(condition + "{");
        group.store_all(phases_.inner_stores);
        code_.add("}");
      });
    }
    if (!phases_.outer_stores.empty()) code_.add("if (member != 0) return;");
    row.store_all(phases_.outer_stores);
    return {.blocks = sym::ceil_div(rows, rows_per_block), .threads = static_cast<int>(threads * rows_per_block)};
  }

  const gpu::LoopForm& form_;
  const Kernel& kernel_;
  const std::optional<int> axis_;
  const int lanes_;
  const lir::Vectorized body_;
  const lir::Phases phases_;
  const Exprs outer_;
  const Exprs inner_;
  Code code_;
};

}  // namespace

Schedule schedule_loops(const Kernel& kernel) {
  if (kernel.has(Instruction::Kind::scan)) return schedule_scan(kernel);
  const gpu::LoopForm form = gpu::loop_form_of(kernel);
  return LoopSchedule(form).build();
}

}  // namespace ferrule::cuda
