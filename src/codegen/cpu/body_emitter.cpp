#include "codegen/cpu/body_emitter.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include "base/check.hpp"

namespace ferrule::cpu {

using AtomKind = sym::Atom::Kind;
using Kind = lir::Instruction::Kind;

BodyEmitter BodyEmitter::with(Expr coordinate, const Operand& value) const {
  BodyEmitter copy = *this;
  if (coordinate.atom()) copy.atoms_[coordinate.atom()] = value;
  return copy;
}

BodyEmitter BodyEmitter::with(const Exprs& coordinates, const Operands& values) const {
  BodyEmitter copy = *this;
  for (std::size_t i = 0; i < coordinates.size(); ++i) {
    if (coordinates[i].atom()) copy.atoms_[coordinates[i].atom()] = values[i];
  }
  return copy;
}

BodyEmitter BodyEmitter::for_body(const lir::Vectorized& other) const {
  BodyEmitter copy(f_, other, lanes_);
  copy.mask_ = mask_;
  copy.atoms_ = atoms_;
  return copy;
}

BodyEmitter BodyEmitter::with_lanes(const Operand& count) const {
  BodyEmitter copy = *this;
  copy.mask_ = f_.less(lane_numbers(i32.times(lanes_)), f_.convert("trunc", f_.min(count, lanes_), "i32"));
  return copy;
}

Operand BodyEmitter::divide(const sym::Atom& division) {
  const Expr top = division.operands[0];
  const Expr bottom = division.operands[1];
  const Operand a = index(top);
  const Operand given = index(bottom);
  const Operand d = bottom.constant() ? given : f_.max(given, 1);
  Operand result;
  if (sym::known_nonnegative(top)) {
    // Vectors of 64-bit integers have no multiplication to divide with.
    const bool is_narrow = top.range().high <= INT32_MAX && bottom.range().high <= INT32_MAX;
    const auto narrowed = [&](const Operand& x) { return f_.convert("trunc", x, is_narrow ? "i32" : "i64"); };
    result = f_.convert("zext", f_.binary(division.kind == AtomKind::mod ? "urem" : "udiv", narrowed(a), narrowed(d)),
                        "i64");
  } else {
    const Operand rounded_down = f_.binary("sdiv", f_.select(f_.less(a, 0), f_.sub(f_.add(a, 1), d), a), d);
    result = division.kind == AtomKind::mod ? f_.sub(a, f_.mul(rounded_down, d)) : rounded_down;
  }
  return bottom.constant() ? result : f_.select(f_.less(0, given), result, 0);
}

Operand BodyEmitter::atom(const sym::Atom& atom) {
  if (atoms_.contains(&atom)) return atoms_.at(&atom);
  if (&atom == body_.lane.atom()) return lane_numbers(i64.times(lanes_));
  if (atom.kind == AtomKind::symbol) return f_.argument(first_size() + lir::parameter_number(atom), i64);
  if (atom.kind == AtomKind::variable) return value(atom.number);
  ensure(atom.kind != AtomKind::coordinate, "a coordinate is used outside its loop");
  if (atom.kind == AtomKind::floor_div || atom.kind == AtomKind::mod) return atoms_[&atom] = divide(atom);
  Operand result = index(atom.operands.front());
  for (const Expr& operand : std::span(atom.operands).subspan(1)) {
    const Operand next = index(operand);
    switch (atom.kind) {
      case AtomKind::min: result = f_.min(result, next); break;
      case AtomKind::max: result = f_.max(result, next); break;
      default: result = f_.select(f_.compare("icmp eq", result, 1), next, result);
    }
  }
  return atoms_[&atom] = result;
}

// Terms come in the order of their coordinates, so partial sums can be hoisted out of the inner loops.
Operand BodyEmitter::index(Expr e) {
  Operand uniform = 0;
  std::optional<Operand> varying;
  for (const sym::Term& term : e.terms()) {
    Operand product = term.coefficient;
    for (auto factor = term.factors.rbegin(); factor != term.factors.rend(); ++factor)
      product = f_.mul(atom(**factor), product);
    if (product.type.lanes == 1) {
      uniform = f_.add(product, uniform);
    } else {
      varying = varying ? f_.add(*varying, product) : product;
    }
  }
  return varying ? f_.add(*varying, uniform) : uniform;
}

std::optional<Operand> BodyEmitter::both(const std::optional<Operand>& a, const std::optional<Operand>& b) {
  if (a && b) return f_.binary("and", *a, *b);
  return a ? a : b;
}

std::optional<Operand> BodyEmitter::passes(const Exprs& guards) {
  std::optional<Operand> all;
  for (const Expr& guard : guards) {
    const Int step = body_.stride_of(guard).value_or(0).constant().value_or(0);
    if (step == 0 || std::abs(step) > INT32_MAX / lanes_) {
      all = both(all, f_.less(-1, index(guard)));
      continue;
    }
    // One comparison of narrow lanes, with all else scalar.
    const Int reach = std::abs(step) * lanes_;
    const Operand least = f_.max(f_.min(index(-body_.first_lane(guard)), reach), -reach);
    all = both(all, f_.compare("icmp sge", lane_numbers(i32.times(lanes_), step), f_.convert("trunc", least, "i32")));
  }
  return all;
}

Operand BodyEmitter::address(const lir::Access& access) {
  const Type type = memory_type(body_.kernel.buffers[access.buffer]);
  return f_.address(f_.argument(access.buffer, pointer), type, index(body_.first_lane(access.offset)));
}

Operand BodyEmitter::address_or_zeros(const lir::Access& access, Expr length) {
  const auto exists = passes(access.guards);
  return exists ? f_.select(*exists, address(access), f_.zeros(length.constant().value() * 4)) : address(access);
}

Operand BodyEmitter::scattered_addresses(const lir::Access& access) {
  const Type type = memory_type(body_.kernel.buffers[access.buffer]);
  const auto stride = body_.stride_of(access.offset);
  if (stride && stride->constant() && std::abs(*stride->constant()) < INT32_MAX / lanes_) {
    return f_.address(address(access), type, lane_numbers(i32.times(lanes_), *stride->constant()));
  }
  return f_.address(f_.argument(access.buffer, pointer), type, f_.splat(index(access.offset), lanes_));
}

std::optional<Operand> BodyEmitter::is_one_run(const lir::Access& access) {
  const std::optional<Exprs> numbers = piece_numbers(body_, access.offset);
  if (!numbers) return std::nullopt;
  const auto spans = [&](Expr e, Int distance) {
    const Expr last = sym::substitute(e, sym::replacing(body_.lane, lanes_ - 1));
    return f_.compare("icmp eq", index(last - body_.first_lane(e)), distance);
  };
  Operand all = spans(access.offset, lanes_ - 1);
  for (const Expr& number : *numbers) all = f_.binary("and", all, spans(number, 0));
  return all;
}

// Each run is loaded under the mask of the lanes that want its elements, so nothing else is touched.
Operand BodyEmitter::load_pattern(const lir::Access& access, const LanePattern& pattern, const Operand& mask) {
  const Type type = memory_type(body_.kernel.buffers[access.buffer]).times(lanes_);
  Operands runs;
  for (const Expr& start : pattern.starts) {
    std::vector<int> readers;
    for (int element = 0; element < lanes_; ++element) {
      const auto reader = std::ranges::find(pattern.sources, std::ssize(runs) * lanes_ + element);
      readers.push_back(static_cast<int>(reader - pattern.sources.begin()));
    }
    const Operand wanted = f_.shuffle(f_.splat(mask, lanes_), integer(0, i1.times(lanes_)), readers);
    runs.push_back(f_.masked_load(type, address({access.buffer, start}), wanted));
  }
  if (runs.size() <= 2) return f_.shuffle(runs.front(), runs.back(), pattern.sources);
  std::vector<int> both(static_cast<std::size_t>(2 * lanes_));
  std::iota(both.begin(), both.end(), 0);
  const Operand first_two = f_.shuffle(runs[0], runs[1], both);
  return f_.shuffle(first_two, f_.shuffle(runs[2], runs.back(), both), pattern.sources);
}

Operand BodyEmitter::load_spread(const lir::Access& access, const std::optional<Operand>& exists) {
  const Type type = memory_type(body_.kernel.buffers[access.buffer]).times(lanes_);
  const Operand mask = both(mask_, exists).value_or(integer(1, i1));
  if (const auto pattern = pattern_of(body_, access.offset, lanes_)) {
    // An element that several lanes share goes by the first of them, which suits only a mask that is a prefix.
    const bool has_repeats = std::ssize(std::set(pattern->sources.begin(), pattern->sources.end())) < lanes_;
    if (!has_repeats || !exists || exists->type.lanes == 1) return load_pattern(access, *pattern, mask);
  }
  if (!exists && !mask_ && lanes_ > 4 && !access.dependencies().empty()) {
    // Offsets come out of memory faster than out of a vector.
    const Operand offsets = f_.stack(Int{lanes_} * 8);
    f_.store(f_.splat(index(access.offset), lanes_), offsets);
    const Operand listed = f_.opaque(offsets);
    Operand loaded{type, "poison"};
    for (int lane = 0; lane < lanes_; ++lane) {
      const Operand from =
          f_.address(f_.argument(access.buffer, pointer), type, f_.load(i64, f_.address(listed, i64, lane)));
      loaded = f_.insert(loaded, f_.load(type.times(1), from), lane);
    }
    return loaded;
  }
  const std::optional<Operand> is_run = is_one_run(access);
  if (!is_run) return f_.masked_load(type, scattered_addresses(access), mask);
  const Operand start = address(access);
  const Variable loaded = f_.variable({type, "zeroinitializer"});
  f_.when(
      *is_run, [&] { f_.set(loaded, f_.masked_load(type, start, mask)); },
      [&] { f_.set(loaded, f_.masked_load(type, BodyEmitter(*this).scattered_addresses(access), mask)); });
  return f_.get(loaded);
}

Operand BodyEmitter::load(const lir::Instruction& instruction) {
  for (const int check : instruction.operands) value(check);
  const lir::Access& access = instruction.access;
  const DType stored = body_.kernel.buffers[access.buffer];
  const auto exists = passes(access.guards);
  const auto stride = body_.stride_of(access.offset);
  const bool is_guard_uniform = !exists || exists->type.lanes == 1;
  if (exists && access.offset == 0 && body_.kernel.constant_bytes[access.buffer] > 0) {
    const Operand only = from_memory(f_, f_.load(memory_type(stored), address(access)), stored);
    return f_.select(*exists, only, constant(instruction.number, instruction.dtype));
  }
  const Type type = memory_type(stored).times(stride == 0 && is_guard_uniform ? 1 : lanes_);
  const bool is_plain = is_guard_uniform && (stride == 0 || (stride == 1 && !mask_));
  if (is_plain && !exists) return from_memory(f_, f_.load(type, address(access)), stored);
  if (is_plain && memory_type(stored) == register_type(stored)) {
    // Choosing an address is cheaper than choosing a vector.
    const Operand fill = f_.global(f_.splat(constant(instruction.number, stored), type.lanes));
    return f_.load(type, f_.select(*exists, address(access), fill));
  }
  Operand loaded;
  if (is_plain) {
    loaded = f_.load(type, f_.select(*exists, address(access), f_.zeros(type.bytes())));
  } else if (stride == 1 && exists && memory_type(stored) == register_type(stored)) {
    // The guards on the lanes are the same for every row of a window, so only they go into the mask.
    Exprs of_lanes = access.guards;
    Exprs of_row = access.guards;
    std::erase_if(of_lanes, [&](Expr guard) { return !body_.varies_in(guard); });
    std::erase_if(of_row, [&](Expr guard) { return body_.varies_in(guard); });
    const Operand fill = f_.splat(constant(instruction.number, stored), lanes_);
    const auto has_row = passes(of_row);
    const Operand mask = both(mask_, passes(of_lanes)).value_or(integer(1, i1));
    return f_.select(
        mask,
        f_.masked_load(type, has_row ? f_.select(*has_row, address(access), f_.global(fill)) : address(access), mask),
        fill);
  } else if (stride == 1) {
    loaded = f_.masked_load(type, address(access), both(mask_, exists).value_or(integer(1, i1)));
  } else {
    loaded = load_spread(access, exists);
  }
  const Operand result = from_memory(f_, loaded, stored);
  return !exists || instruction.fills_with_zero()
             ? result
             : f_.select(*exists, result, constant(instruction.number, instruction.dtype));
}

Operand BodyEmitter::check(const lir::Instruction& instruction) {
  const Operand given = value(instruction.operands.front());
  const Operand extent = index(instruction.access.offset);
  const Operand position = f_.select(f_.less(given, 0), f_.add(given, extent), given);
  const Operand is_outside = f_.compare("icmp uge", position, extent);
  if (instruction.site == lir::no_site) return f_.select(is_outside, 0, position);
  const Operand is_bad = given.type.lanes > 1 && mask_ ? f_.binary("and", is_outside, *mask_) : is_outside;
  f_.when(across_lanes(f_, Scalar::bit_or, DType::boolean, is_bad), [&] {
    const int first_extra = first_size() + body_.kernel.scalars;
    const Operand error = f_.argument(first_extra, pointer);
    // The first failure is the cause of any later ones.
    f_.when(f_.compare("icmp eq", f_.load(i64, error), 0), [&] {
      f_.store(f_.add(f_.argument(first_extra + 1, i64), instruction.site + 1), error);
      f_.store(across_lanes(f_, Scalar::max, DType::i64, f_.select(is_bad, given, INT64_MIN)),
               f_.address(error, i64, 1));
      f_.store(extent, f_.address(error, i64, 2));
    });
  });
  return f_.select(is_outside, 0, position);
}

Operand BodyEmitter::value(int id) {
  if (values_.contains(id)) return values_.at(id);
  const lir::Instruction& instruction = body_.kernel.body[id];
  switch (instruction.kind) {
    case Kind::constant: return constant(instruction.number, instruction.dtype);
    case Kind::index: return values_[id] = index(instruction.access.offset);
    case Kind::load: return values_[id] = load(instruction);
    case Kind::check: return values_[id] = check(instruction);
    case Kind::scalar: {
      Operands operands;
      for (const int operand : instruction.operands) operands.push_back(value(operand));
      return values_[id] = apply(f_, instruction.op, body_.kernel.body[instruction.operands.back()].dtype,
                                 instruction.dtype, operands);
    }
    default: internal_error("the schedule has not provided a value");
  }
}

Operand BodyEmitter::accumulate(int id, const Operand& total) {
  Operand result = total;
  for (const int term : body_.kernel.body[id].operands) result = add_term(body_.kernel.body[id], term, result);
  return result;
}

// Hillis and Steele's scan: each round doubles the reach.
Operand BodyEmitter::scan_lanes(int id, const Operand& total) {
  const lir::Instruction& scan = body_.kernel.body[id];
  const DType held_in = total.type.element == register_type(scan.dtype).element ? scan.dtype : DType::f64;
  const Operand nothing = f_.splat(constant(identity_of(scan.op, held_in), held_in), lanes_);
  Operand running = f_.splat(f_.convert("fpext", value(scan.operands.front()), total.type.element), lanes_);
  for (int reach = 1; reach < lanes_; reach *= 2) {
    std::vector<int> earlier;
    for (int lane = 0; lane < lanes_; ++lane) earlier.push_back(lanes_ + lane - reach);
    running = apply(f_, scan.op, held_in, held_in, {f_.shuffle(nothing, running, earlier), running});
  }
  return apply(f_, scan.op, held_in, held_in, {total, running});
}

Operand BodyEmitter::add_term(const lir::Instruction& reduction, int operand, const Operand& total) {
  const lir::Instruction& term = body_.kernel.body[operand];
  if (total.type.element != register_type(reduction.dtype).element)
    return f_.binary("fadd", total, f_.convert("fpext", value(operand), total.type.element));
  const bool is_fresh_product =
      term.kind == Kind::scalar && term.op == Scalar::mul && is_float(term.dtype) && !values_.contains(operand);
  if (reduction.op == Scalar::add && is_fresh_product)
    return f_.fma(value(term.operands[0]), value(term.operands[1]), total);
  return apply(f_, reduction.op, reduction.dtype, reduction.dtype, {total, value(operand)});
}

Operand BodyEmitter::stored_lanes(const lir::Store& store) {
  const auto convert = body_.kernel.body[store.value].dtype == DType::f32 ? narrowed : to_memory;
  return f_.splat(convert(f_, value(store.value), body_.kernel.buffers[store.access.buffer]), lanes_);
}

// Lanes may hit one element, so they take turns, unless they turn out to be neighbours.
void BodyEmitter::combine_lanes(const lir::Store& store) {
  const DType dtype = body_.kernel.buffers[store.access.buffer];
  const Type type = memory_type(dtype);
  const Operand terms = f_.splat(value(store.value), lanes_);
  const auto is_wanted = store.condition ? std::optional(value(*store.condition)) : std::nullopt;
  const Operand active = f_.splat(both(mask_, is_wanted).value_or(integer(1, i1)), lanes_);
  const auto combined = [&](const Operand& old, const Operand& term) {
    return to_memory(
        f_, apply(f_, store.combine.value_or(Scalar::add), dtype, dtype, {from_memory(f_, old, dtype), term}), dtype);
  };
  const auto at_once = [&](const Operand& to) {
    if (mask_ || (is_wanted && is_wanted->type.lanes > 1))
      return f_.masked_store(combined(f_.masked_load(type.times(lanes_), to, active), terms), to, active);
    f_.when(f_.extract(active, 0), [&] { f_.store(combined(f_.load(type.times(lanes_), to), terms), to); });
  };
  if (lanes_ == 1 || body_.stride_of(store.access.offset) == 1) return at_once(address(store.access));

  const Operand offsets = f_.splat(index(store.access.offset), lanes_);
  const auto element = [&](int lane) {
    return f_.address(f_.argument(store.access.buffer, pointer), type, f_.extract(offsets, lane));
  };
  const Operand is_apart = f_.compare("icmp ne", offsets, f_.add(lane_numbers(offsets.type), f_.extract(offsets, 0)));
  const auto update = [&](int lane) {
    const Operand to = element(lane);
    f_.store(combined(f_.load(type, to), f_.extract(terms, lane)), to);
  };
  const auto in_turn = [&] {
    f_.when(
        across_lanes(f_, Scalar::bit_and, DType::boolean, active),
        [&] {
          for (int lane = 0; lane < lanes_; ++lane) update(lane);
        },
        [&] {
          for (int lane = 0; lane < lanes_; ++lane) f_.when(f_.extract(active, lane), [&] { update(lane); });
        });
  };
  f_.when(across_lanes(f_, Scalar::bit_or, DType::boolean, f_.binary("and", is_apart, active)), in_turn,
          [&] { at_once(element(0)); });
}

void BodyEmitter::store(const lir::Store& store) {
  if (store.combine) return combine_lanes(store);
  const lir::Access& access = store.access;
  const Operand result = value(store.value);
  const auto is_wanted = store.condition ? std::optional(value(*store.condition)) : std::nullopt;
  const auto stride = body_.stride_of(access.offset);
  if (stride == 0 && (!is_wanted || is_wanted->type.lanes == 1)) {
    const Operand to = address(access);
    const auto write = [&] { f_.store(to_memory(f_, f_.extract(result, 0), body_.kernel.buffers[access.buffer]), to); };
    if (is_wanted) return f_.when(*is_wanted, write);
    return write();
  }
  const Operand lanes = stored_lanes(store);
  const auto active = both(mask_, is_wanted);
  const auto write_run = [&](const Operand& to) {
    if (!active) return f_.store(lanes, to);
    if (active->type.lanes == 1) return f_.when(*active, [&] { f_.store(lanes, to); });
    f_.masked_store(lanes, to, *active);
  };
  if (stride == 1) return write_run(address(access));
  const auto write_each = [&](BodyEmitter& emitter) {
    f_.masked_store(lanes, emitter.scattered_addresses(access), active.value_or(integer(1, i1)));
  };
  const std::optional<Operand> is_run = is_one_run(access);
  if (!is_run) return write_each(*this);
  const Operand start = address(access);
  BodyEmitter in_branch = *this;
  f_.when(*is_run, [&] { write_run(start); }, [&] { write_each(in_branch); });
}

}  // namespace ferrule::cpu
