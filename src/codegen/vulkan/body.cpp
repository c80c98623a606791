#include "codegen/vulkan/body.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "codegen/gpu/lanes.hpp"
#include "graph/graph.hpp"
#include "runtime/device.hpp"

namespace ferrule::vulkan {
namespace {

using AtomKind = sym::Atom::Kind;
using Kind = lir::Instruction::Kind;
using gpu::fits_int;

Value as_unsigned(const Value& x) { return convert(x, words_in(x.type) == 2 ? DType::u64 : DType::u32); }
Value as_signed(const Value& x) { return convert(x, words_in(x.type) == 2 ? DType::i64 : DType::i32); }

/// Whether a constant operand may pick bits of the other.
bool is_mask(const lir::Instruction& user, const lir::Instruction& operand) {
  return operand.kind == Kind::constant && is_integer(user.dtype) &&
         (user.op == Scalar::bit_and || user.op == Scalar::rem);
}

}  // namespace

Value both(const Value& a, const Value& b) {
  if (!a.shader) return b;
  return b.shader ? a & b : a;
}

Value floor_quotient(const Value& a, const Value& divisor, bool is_nonnegative) {
  const Value positive = max(divisor, 1);
  const auto narrow_quotient = [&] { return convert(a, DType::u32) / convert(positive, DType::u32); };
  if (is_nonnegative && words_in(a.type) == 1)
    return select((divisor > 0) & (divisor <= a), convert(narrow_quotient(), DType::i32), 0);
  // Dividing in 64 bits is slow, and rarely needed.
  const Variable result(a.shader->number(0, DType::i64));
  a.shader->when(((convert(a, DType::i64) | positive) >> 31) == 0, [&] { result.set(narrow_quotient()); },
                 [&] {
                   const Value towards_zero = a / positive;
                   result.set(select(towards_zero * positive > a, towards_zero - 1, towards_zero));
                 });
  return select(divisor > 0, result.get(), 0);
}

KernelShader::KernelShader(const lir::Kernel& kernel, const Settings& settings, Int thread_count)
    : Shader(settings.target, static_cast<int>(thread_count)),
      accuracy(settings.accuracy),
      argument_count_(kernel.buffers.size() + kernel.scalars) {
  for (std::size_t i = 0; i < argument_count_; ++i)
    (i < kernel.buffers.size() ? buffers : scalars).push_back(argument(i));
  unknown_zero_ = load(arguments, sizeof(spirv::Word)).front();
  return_if(workgroup >= last_argument(workgroups_argument));
  const auto is_check = [](const lir::Instruction& each) { return each.kind == Kind::check; };
  const auto* product = std::get_if<lir::Product>(&kernel.kind);
  if (kernel.has(Kind::check) ||
      (product && product->prologue && std::ranges::any_of(product->prologue->body, is_check)))
    failure_ = variables(3, number(0, DType::i64));
}

Value KernelShader::argument(std::size_t number) {
  return from_words(load(arguments + (zero_arguments + number) * sizeof(Int), sizeof(Int)), DType::i64);
}

Value KernelShader::first_of_workgroup(Int step, Expr limit) const {
  return convert(workgroup, limit.range().high < INT32_MAX / 2 ? DType::i32 : DType::i64) * step;
}

Values KernelShader::load_or_zeros(const Value& address, int bytes, const Value& exists, Sharing sharing) {
  constexpr int most = zero_arguments * sizeof(Int);
  Values words;
  for (int done = 0; done < bytes; done += most)
    words = joined(std::move(words),
                   load(select(exists, address + done, arguments), std::min(bytes - done, most), sharing));
  return words;
}

Value KernelShader::check(const Value& index, const Value& limit, int site) {
  const Value given = convert(index, DType::i64);
  const Value position = select(given < 0, given + limit, given);
  const Value is_inside = convert(position, DType::u64) < convert(limit, DType::u64);
  const Value is_first = !is_inside & (failure_[0].get() == 0);
  const Values fields{site + 1, given, limit};
  for (std::size_t i = 0; i < fields.size(); ++i) failure_[i].set(select(is_first, fields[i], failure_[i].get()));
  return select(is_inside, position, 0);
}

void KernelShader::probe_loops() {
  const Value wanted = convert(last_argument(probe_argument), DType::i32);
  const Variable done(number(0, DType::i32));
  loop_while([&] { return done.get() < wanted; }, [&] { done.set(done.get() + 1); });
  when(done.get() != wanted,
       [&] { store(last_argument(error_argument), {number(runtime::loop_cut_short, DType::u32)}, 4); });
}

Schedule KernelShader::finish(Schedule schedule) {
  if (has_loops()) probe_loops();
  if (failure_.empty()) return Shader::finish(std::move(schedule));
  when(failure_[0].get() != 0, [&] {
    // The first failure is the cause of any later ones.
    const Value error = last_argument(error_argument);
    const Value site = failure_[0].get() + last_argument(first_site_argument);
    when(atomic(spirv::Op::AtomicCompareExchange, error, DType::u32, {site, 0}) == 0, [&] {
      for (const int field : {1, 2}) store(error + field * sizeof(Int), to_words(failure_[field].get()), sizeof(Int));
    });
  });
  return Shader::finish(std::move(schedule));
}

Body Body::with(Expr coordinate, const Value& value) const {
  Body copy = *this;
  if (!coordinate.atom()) return copy;
  const Value typed = value.shader ? value : shader_->constant(value.number, DType::i32);
  copy.coordinates_[coordinate.atom()] = fits_int(coordinate) ? convert(typed, DType::i32) : as_signed(typed);
  return copy;
}

Body Body::at_offset(const Value& offset, const Exprs& extents, int first) const {
  const Expr flat = sym::coordinate(body_->kernel.axes() + 1, sym::product(extents));
  Body at_flat = with(flat, offset);
  Body bound = *this;
  for (int i = 0; const Expr& place : ir::unflatten(flat, extents)) {
    bound = bound.with(sym::coordinate(first + i, extents[i]), at_flat.index(place));
    ++i;
  }
  return bound;
}

Value Body::atom(const sym::Atom& atom, int lane) {
  if (coordinates_.contains(&atom)) return coordinates_.at(&atom);
  if (&atom == body_->lane.atom()) return shader_->number(lane, DType::i32);
  if (atom.kind == AtomKind::symbol) return shader_->scalars.at(lir::parameter_number(atom));
  if (atom.kind == AtomKind::variable) return value(atom.number, lane);
  ensure(atom.kind != AtomKind::coordinate, "a coordinate is used outside its loop");
  Value result = index(atom.operands.front(), lane);
  for (const Expr& operand : std::span(atom.operands).subspan(1)) {
    const Value next = index(operand, lane);
    const bool is_nonnegative = sym::known_nonnegative(atom.operands.front());
    if (atom.kind == AtomKind::min) {
      result = min(result, next);
    } else if (atom.kind == AtomKind::max) {
      result = max(result, next);
    } else if (atom.kind == AtomKind::broadcast) {
      result = select(result == 1, next, result);
    } else if (atom.kind == AtomKind::mod && fits_int(operand) &&
               std::has_single_bit<std::uint64_t>(std::max<Int>(operand.constant().value_or(0), 0)) &&
               (operand == 2 || words_in(result.type) == 2)) {
      result = convert(result, DType::i32) & shader_->hidden(convert(next, DType::i32) - 1);
    } else if (is_nonnegative && operand.constant() > 0 && fits_int(operand)) {
      const Int divisor = *operand.constant();
      result = as_signed(atom.kind == AtomKind::mod ? as_unsigned(result) % divisor : as_unsigned(result) / divisor);
    } else {
      const Value quotient = floor_quotient(result, next, is_nonnegative);
      result = atom.kind == AtomKind::mod ? select(next > 0, result - quotient * next, 0) : quotient;
    }
  }
  return fits_int(Expr::of(&atom)) ? convert(result, DType::i32) : result;
}

// Sums and products wrap, so one whose result fits 32 bits needs no more on the way.
Value Body::index(Expr e, int lane) {
  if (e.atom()) return as_signed(fits_int(e) ? convert(atom(*e.atom(), lane), DType::i32) : atom(*e.atom(), lane));
  std::optional<Value> narrow;
  std::optional<Value> wide;
  Expr narrow_sum = 0;
  for (const sym::Term& term : e.terms()) {
    const bool is_narrow = fits_int(e) || (fits_int(Expr::of(term)) && fits_int(narrow_sum + Expr::of(term)));
    const DType type = is_narrow ? DType::i32 : DType::i64;
    std::optional<Value> product;
    for (const sym::Atom* factor : term.factors) {
      const Value next = convert(atom(*factor, lane), type);
      product = product ? *product * next : next;
    }
    const Value scaled = product ? *product * term.coefficient : shader_->constant({.integer = term.coefficient}, type);
    if (is_narrow && !fits_int(e)) narrow_sum += Expr::of(term);
    std::optional<Value>& sum = is_narrow ? narrow : wide;
    sum = sum ? *sum + scaled : scaled;
  }
  if (wide) return narrow ? *wide + *narrow : *wide;
  return narrow ? *narrow : shader_->number(0, DType::i32);
}

Value Body::address(const lir::Access& access, int lane, Expr moving) {
  const int bytes = bytes_of(body_->kernel.buffers[access.buffer]);
  const Expr inner = gpu::terms_with(access.offset, moving);
  const Value start = shader_->buffers[access.buffer] + convert(index(access.offset - inner, lane), DType::i64) * bytes;
  return inner == 0 ? start : start + convert(index(inner, lane), DType::i64) * bytes;
}

Value Body::exists(const lir::Access& access, int lane) {
  Value passes = 1;
  for (const Expr& guard : access.guards) passes = both(passes, index(guard, lane) >= 0);
  return passes;
}

Values Body::load(int id) {
  const lir::Instruction& instruction = body_->kernel.body[id];
  const lir::Access& access = instruction.access;
  const DType stored = body_->kernel.buffers[access.buffer];
  const int together = gpu::is_packed(*body_, lanes_, access) ? lanes_ : 1;
  Values elements;
  for (int lane = 0; lane < (body_->varies[id] ? lanes_ : 1); lane += together) {
    const Value is_there = exists(access, lane);
    const Values words = shader_->load_or_zeros(address(access, lane), bytes_of(stored, together), is_there);
    for (const Value& raw : unpack(words, stored, together)) {
      const Value element = convert(raw, register_type(instruction.dtype));
      elements.push_back(instruction.fills_with_zero()
                             ? element
                             : select(is_there, element, literal(*shader_, instruction.number, instruction.dtype)));
    }
  }
  return elements;
}

Value Body::compute(int id, int lane) {
  const lir::Instruction& instruction = body_->kernel.body[id];
  Values operands;
  for (const int operand : instruction.operands) operands.push_back(value(operand, lane));
  switch (instruction.kind) {
    case Kind::constant: return literal(*shader_, instruction.number, instruction.dtype);
    case Kind::index: return convert(index(instruction.access.offset, lane), register_type(instruction.dtype));
    case Kind::check:
      if (instruction.site == lir::no_site) return convert(operands[0], DType::i64);
      return shader_->check(operands[0], index(instruction.access.offset, lane), instruction.site);
    case Kind::scalar:
      for (std::size_t i = 0; i < operands.size(); ++i) {
        if (is_mask(instruction, body_->kernel.body[instruction.operands[i]]))
          operands[i] = shader_->hidden(operands[i]);
      }
      return operation(instruction.op, body_->kernel.body[instruction.operands.back()].dtype, instruction.dtype,
                       operands, shader_->accuracy);
    default: internal_error("the schedule has not provided a value");
  }
}

Value Body::value(int id, int lane) {
  if (!values_.contains(id)) {
    const lir::Instruction& instruction = body_->kernel.body[id];
    Values computed;
    if (instruction.kind == Kind::load) {
      for (const int check : instruction.operands) value(check);
      computed = load(id);
    }
    while (std::ssize(computed) < (body_->varies[id] ? lanes_ : 1))
      computed.push_back(compute(id, static_cast<int>(computed.size())));
    set(id, std::move(computed));
  }
  const Values& known = values_.at(id);
  return known[known.size() == 1 ? 0 : lane];
}

Values Body::values(int id) {
  Values all;
  for (int lane = 0; lane < lanes_; ++lane) all.push_back(value(id, lane));
  return all;
}

Value Body::with_term(const lir::Instruction& reduction, int term, const Value& total, int lane) {
  const lir::Instruction& product = body_->kernel.body[term];
  if (!gpu::adds_product(reduction, product))
    return combining_by(reduction.op, reduction.dtype)(total, value(term, lane));
  const Value left = value(product.operands[0], lane);
  return multiply_add(left, value(product.operands[1], lane), total);
}

int Body::stored_value(const lir::Store& store) const {
  return gpu::rounds_twice(body_->kernel, store) && !values_.contains(store.value)
             ? body_->kernel.body[store.value].operands[0]
             : store.value;
}

void Body::load_ahead() {
  for (int id = 0; const lir::Instruction& instruction : body_->kernel.body) {
    if (instruction.kind == Kind::load && instruction.operands.empty() && instruction.access.dependencies().empty())
      value(id);
    ++id;
  }
}

void Body::prepare(const std::vector<int>& stores) {
  for (const int number : stores) {
    const lir::Store& wanted = body_->kernel.stores[number];
    value(stored_value(wanted));
    for (const int check : wanted.access.dependencies()) value(check);
    if (wanted.condition) value(*wanted.condition);
  }
}

void Body::store_all(const std::vector<int>& stores) {
  prepare(stores);
  for (const int number : stores) store(body_->kernel.stores[number]);
}

void Body::store(const lir::Store& store) {
  const DType stored = body_->kernel.buffers[store.access.buffer];
  const bool is_packed = gpu::is_packed(*body_, lanes_, store.access) && !store.combine &&
                         !(store.condition && body_->varies[*store.condition]);
  const int together = is_packed ? lanes_ : 1;
  const Values elements = values(stored_value(store));
  for (int lane = 0; lane < lanes_; lane += together) {
    shader_->when(store.condition ? value(*store.condition, lane) : 1, [&] {
      if (store.combine) return combine_atomically(store, lane);
      shader_->store(address(store.access, lane), pack(part(elements, lane, lane + together), stored),
                     bytes_of(stored, together));
    });
  }
}

// Compare and swap, on the word that holds the element.
void Body::combine_atomically(const lir::Store& store, int lane) {
  using spirv::Op;
  const DType stored = body_->kernel.buffers[store.access.buffer];
  const Value element = address(store.access, lane);
  const Value update = value(stored_value(store), lane);
  if (store.combine == Scalar::add && (stored == DType::i32 || stored == DType::u32)) {
    shader_->atomic(Op::AtomicIAdd, element, DType::u32, {update});
    return;
  }
  const bool is_narrow = size_of(stored) < 4;
  const DType type = words_in(stored) == 2 ? DType::u64 : DType::u32;
  const Value word = is_narrow ? element & ~Int{3} : element;
  const Value shift = is_narrow ? convert(element & 3, DType::u32) * 8 : 0;
  const Variable seen(shader_->atomic(Op::AtomicLoad, word, type, {}));
  const Variable is_pending(shader_->number(1, DType::boolean));
  shader_->loop_while([&] { return is_pending.get(); },
                      [&] {
                        const Value old = seen.get();
                        const Value combined = combining_by(*store.combine, body_->kernel.body[store.value].dtype)(
                            unpack(to_words(old >> shift), stored, 1).front(), update);
                        Value fresh = from_words(pack({combined}, stored), type);
                        if (is_narrow) {
                          const Value field = shader_->number((1 << bytes_of(stored, 8)) - 1, DType::u32) << shift;
                          fresh = (old & ~field) | fresh << shift;
                        }
                        // Most updates of a maximum change nothing.
                        shader_->when(fresh != old, [&] {
                          seen.set(shader_->atomic(Op::AtomicCompareExchange, word, type, {fresh, old}));
                        });
                        is_pending.set(seen.get() != old);
                      });
}

}  // namespace ferrule::vulkan
