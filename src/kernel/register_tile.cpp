#include "kernel/register_tile.hpp"

#include <algorithm>
#include <map>

#include "graph/graph.hpp"
#include "kernel/phases.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;

constexpr Int max_taps = 9;
// Of the body times its copies. Compile time grows faster than this.
constexpr Int max_instructions = 512;
// Of the loads that there were.
constexpr double max_share_left = 0.8;

struct RegisterTile {
  int axis = 0;
  Int count = 1;
  std::optional<int> tap_axis;  ///< The inner axis that is unrolled.
  Int taps = 1;
};

/// A count that divides the axis needs no guards.
Int count_for(Expr extent, Int most) {
  most = std::min(most, extent.range().high);
  for (Int count = most; 2 * count >= most && count > 1; --count) {
    if (extent.divisor() % count == 0) return count;
  }
  return most;
}

/// How many distinct elements a tile reads through one load, for each term of its sums.
double loads_per_term(const Kernel& kernel, const Access& load, const RegisterTile& tile) {
  const auto step = sym::stride_along(load.offset, kernel.coordinate(tile.axis));
  if (step == 0) return 1.0 / static_cast<double>(tile.count);
  if (!step || !tile.tap_axis) return 1;
  const auto tap_step = sym::stride_along(load.offset, kernel.coordinate(*tile.tap_axis));
  for (Int stride = 1; tap_step && stride < tile.taps; ++stride) {
    if (*step == *tap_step * stride)
      return static_cast<double>((tile.count - 1) * stride + tile.taps) / static_cast<double>(tile.count * tile.taps);
  }
  return 1;
}

std::optional<RegisterTile> best_tile(const Kernel& kernel, const Phases& phases, int vector_axis, Int most) {
  std::vector<Access> loads;
  Int inner_instructions = 1;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    if (!phases.is_inner[id]) continue;
    ++inner_instructions;
    if (kernel.body[id].kind == Kind::load) loads.push_back(kernel.body[id].access);
  }
  std::optional<RegisterTile> best;
  double least = max_share_left * static_cast<double>(loads.size());
  const auto consider = [&](const RegisterTile& tile) {
    if (tile.count < 2 || tile.count * (tile.taps * inner_instructions + cost_of(kernel.body)) > max_instructions)
      return;
    double total = 0;
    for (const Access& load : loads) total += loads_per_term(kernel, load, tile);
    if (total >= least) return;
    least = total;
    best = tile;
  };
  for (int axis = kernel.outer_axes; axis-- > 0;) {
    if (axis == vector_axis) continue;
    const Int count = count_for(kernel.extents[axis], most);
    consider({axis, count});
    for (int inner = kernel.outer_axes; inner < kernel.axes(); ++inner) {
      const Int taps = kernel.extents[inner].constant().value_or(0);
      if (inner != vector_axis && taps > 1 && taps <= max_taps) consider({axis, count, inner, taps});
    }
  }
  return best;
}

class Jammer {
 public:
  Jammer(const Kernel& kernel, const Phases& phases, const RegisterTile& tile)
      : kernel_(kernel), phases_(phases), tile_(tile), jammed_(kernel) {
    jammed_.extents[tile.axis] = sym::ceil_div(kernel.extents[tile.axis], tile.count);
    if (tile.tap_axis) jammed_.extents[*tile.tap_axis] = 1;
    jammed_.body.clear();
    jammed_.stores.clear();
  }

  Kernel build() {
    std::vector<std::pair<int, Expr>> guards;
    for (Int member = 0; member < tile_.count; ++member) {
      const auto first_new = static_cast<int>(jammed_.body.size());
      const Expr room = kernel_.extents[tile_.axis] - 1 - position_of(member);
      const bool may_be_missing = member > 0 && kernel_.extents[tile_.axis].divisor() % tile_.count != 0;
      for (const Store& store : kernel_.stores) {
        jammed_.stores.push_back({moved(store.access, member, 0), copy(store.value, member, 0)});
        if (may_be_missing) jammed_.stores.back().condition = is_nonnegative(room);
      }
      // A load that several members share is needed if the first of them exists.
      for (int id = first_new; may_be_missing && id < std::ssize(jammed_.body); ++id) {
        if (jammed_.body[id].kind == Kind::load) guards.emplace_back(id, room);
      }
    }
    for (const auto& [id, room] : guards) jammed_.body[id].access.guards.push_back(room);
    return std::move(jammed_);
  }

 private:
  Expr position_of(Int member) const { return jammed_.coordinate(tile_.axis) * tile_.count + member; }

  Access moved(Access access, Int member, Int tap) const {
    Exprs position = ir::coordinates_of(kernel_.extents);
    position[tile_.axis] = position_of(member);
    if (tile_.tap_axis) position[*tile_.tap_axis] = tap;
    access.offset = sym::substitute(access.offset, sym::at(position));
    access.guards = sym::substitute(access.guards, sym::at(position));
    std::erase_if(access.guards, sym::known_nonnegative);
    return access;
  }

  int is_nonnegative(Expr e) {
    const auto index = [&](Expr value) {
      return add_once(jammed_.body, {.kind = Kind::index, .dtype = DType::i64, .access = {.offset = value}});
    };
    const int zero = index(0);
    return add_once(jammed_.body, {Kind::scalar, DType::boolean, Scalar::le, {zero, index(e)}});
  }

  int copy(int id, Int member, Int tap) {
    const std::tuple key(id, member, phases_.is_inner[id] ? tap : 0);
    if (copies_.contains(key)) return copies_.at(key);
    Instruction instruction = kernel_.body[id];
    instruction.access = moved(instruction.access, member, tap);
    if (instruction.kind == Kind::reduce) {
      const int term = std::exchange(instruction.operands, {}).front();
      for (Int each = 0; each < tile_.taps; ++each) instruction.operands.push_back(copy(term, member, each));
    } else {
      for (int& operand : instruction.operands) operand = copy(operand, member, tap);
    }
    return copies_[key] = add_once(jammed_.body, instruction);
  }

  const Kernel& kernel_;
  const Phases& phases_;
  const RegisterTile tile_;
  Kernel jammed_;
  std::map<std::tuple<int, Int, Int>, int> copies_;
};

}  // namespace

std::optional<Kernel> with_register_tile(const Kernel& kernel, int vector_axis, Int most) {
  if (!kernel.is<Row>() || !kernel.has_one_plain_store() || kernel.has(Kind::check)) return std::nullopt;
  const Phases phases = phases_of(kernel);
  if (!phases.inner_stores.empty() || phases.reductions.size() != 1) return std::nullopt;
  const auto tile = best_tile(kernel, phases, vector_axis, most);
  return tile ? std::optional(Jammer(kernel, phases, *tile).build()) : std::nullopt;
}

}  // namespace ferrule::lir
