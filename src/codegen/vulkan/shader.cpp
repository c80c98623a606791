#include "codegen/vulkan/shader.hpp"

#include <bit>
#include <utility>

#include "base/check.hpp"
#include "base/lists.hpp"
#include "base/memory.hpp"

namespace ferrule::vulkan {

using namespace spirv;

namespace {

constexpr int widest_access = 16;

Word scope_of(Sharing sharing) { return sharing == Sharing::device ? scope::Device : scope::Workgroup; }

}  // namespace

Variable::Variable(const Value& initial)
    : shader_(initial.shader), pointer_(shader_->local(shader_->type_of(initial.type))), type_(initial.type) {
  set(initial);
}
Value Variable::get() const { return shader_->emit(Op::Load, type_, {pointer_}); }
void Variable::set(const Value& value) const {
  shader_->statement(Op::Store, {pointer_, typed(*shader_, value, type_).id});
}

Variables variables(Int count, const Value& initial) {
  Variables list;
  while (std::ssize(list) < count) list.emplace_back(initial);
  return list;
}

Values values_of(const Variables& list) {
  Values values;
  for (const Variable& each : list) values.push_back(each.get());
  return values;
}

void set_all(const Variables& list, const Values& values) {
  for (std::size_t i = 0; i < list.size(); ++i) list[i].set(values[i]);
}

Id Shared::cell_pointer(const Value& index) const {
  const Id type = shader->pointer_to(shader->type_of(DType::u32, cell_words()), storage::Workgroup);
  const Value number = typed(*shader, index, DType::u32) / cell_words() + start / cell_words();
  return shader->emit(Op::AccessChain, type, {shader->shared_arrays_.at(cell).variable, number.id});
}

Id Shared::word_pointer(const Value& index) const {
  if (cell == Cell::word) return cell_pointer(index);
  const Value word = typed(*shader, index, DType::u32) + start;
  return shader->emit(Op::AccessChain, shader->pointer_to(shader->type_of(DType::u32), storage::Workgroup),
                      {shader->shared_arrays_.at(cell).variable, (word / vector_words).id, (word % vector_words).id});
}

Value Shared::load(const Value& index, DType type) const { return from_words(load_words(index, words_in(type)), type); }

Values Shared::load_words(const Value& index, int count) const {
  const int together = count % cell_words() == 0 ? cell_words() : 1;
  Values words;
  for (int word = 0; word < count; word += together) {
    const Id pointer = together > 1 ? after(word).cell_pointer(index) : after(word).word_pointer(index);
    const Id loaded =
        shader->emit(Op::Load, shader->type_of(DType::u32, together), joined({pointer}, shader->shared_access(false)));
    words = joined(std::move(words), together > 1 ? shader->components(loaded, DType::u32, together)
                                                  : Values{{*shader, loaded, DType::u32}});
  }
  return words;
}

void Shared::store(const Value& index, const Value& value) const { store(index, to_words(value)); }

void Shared::store(const Value& index, const Values& words) const {
  const int together = words.size() % cell_words() == 0 ? cell_words() : 1;
  for (int word = 0; word < std::ssize(words); word += together) {
    const Operands operands =
        together > 1 ? Operands{after(word).cell_pointer(index), shader->vector_of(part(words, word, word + together))}
                     : Operands{after(word).word_pointer(index), words[word].id};
    shader->statement(Op::Store, joined(operands, shader->shared_access(true)));
  }
}

Value Shared::update_atomically(Op op, const Value& index, const Value& operand) const {
  return shader->emit(op, DType::u32,
                      {word_pointer(index), shader->id_of(scope::Workgroup), shader->id_of(semantics::Relaxed),
                       typed(*shader, operand, DType::u32).id});
}

Shader::Shader(const Target& chosen, int thread_count)
    : target(chosen), threads(thread_count), main_(module.fresh_id()), glsl_set_(module.fresh_id()) {
  ensure(threads <= max_threads && threads % target.subgroup_size == 0, "a workgroup has a size that devices lack");
  using enum Capability;
  for (const Capability capability :
       {Capability::Shader, Int64, GroupNonUniform, SignedZeroInfNanPreserve, Capability::VulkanMemoryModel,
        VulkanMemoryModelDeviceScope, PhysicalStorageBufferAddresses})
    module.require(capability);
  const Id nothing = module.declare(Op::TypeVoid, {});
  module.add(Section::locals, Op::Function, {nothing, main_, 0, module.declare(Op::TypeFunction, {nothing})});
  module.add(Section::locals, Op::Label, {module.fresh_id()});

  // Nothing promises that a subgroup has consecutive invocation indices, so threads are numbered by subgroups.
  const Value subgroup(*this, load_built_in(built_in::SubgroupId, 1), DType::u32);
  const Value place(*this, load_built_in(built_in::SubgroupLocalInvocationId, 1), DType::u32);
  // The mask changes nothing, and tells the driver's compiler the range.
  thread = (subgroup * target.subgroup_size + place) & (std::bit_ceil<unsigned>(threads) - 1);
  const Values position = components(load_built_in(built_in::WorkgroupId, 3), DType::u32, 3);
  const Values grid = components(load_built_in(built_in::NumWorkgroups, 3), DType::u32, 3);
  workgroup = position[1] * grid[0] + position[0];
  part = convert(position[2], DType::i32);
  parts = convert(grid[2], DType::i32);

  const Id block = module.declare(Op::TypeStruct, {type_of(DType::i64)});
  module.add(Section::decorations, Op::Decorate, {block, decoration::Block});
  module.add(Section::decorations, Op::MemberDecorate, {block, 0, decoration::Offset, 0});
  const Id member = emit(Op::AccessChain, pointer_to(type_of(DType::i64), storage::PushConstant),
                         {global(block, storage::PushConstant), id_of(0)});
  arguments = emit(Op::Load, DType::i64, {member});
}

Id Shader::type_of(DType type, int count) {
  if (count > 1) return module.declare(Op::TypeVector, {type_of(type), static_cast<Word>(count)});
  if (type == DType::boolean) return module.declare(Op::TypeBool, {});
  if (type == DType::bf16) {
    module.require(Capability::BFloat16TypeKHR);
    return module.declare(Op::TypeFloat, {16, BFloat16KHR});
  }
  if (type == DType::f64) module.require(Capability::Float64);
  if (type == DType::f16) module.require(Capability::Float16);
  if (type == DType::u8) module.require(Capability::StorageBuffer8BitAccess);
  if (type == DType::u16) module.require(Capability::StorageBuffer16BitAccess);
  // Each instruction says whether it takes integers as signed, so their types need not.
  const auto bits = static_cast<Word>(bits_of(type));
  return is_float(type) ? module.declare(Op::TypeFloat, {bits}) : module.declare(Op::TypeInt, {bits, 0});
}

Id Shader::pointer_to(Id type, Word storage) { return module.declare(Op::TypePointer, {storage, type}); }

Id Shader::global(Id type, Word storage) {
  const Id pointer = pointer_to(type, storage);
  module.add(Section::globals, Op::Variable, {pointer, interface_.emplace_back(module.fresh_id()), storage});
  return interface_.back();
}

Id Shader::local(Id type, const Operands& initializer) {
  const Id id = module.fresh_id();
  module.add(Section::locals, Op::Variable,
             joined({pointer_to(type, storage::Function), id, storage::Function}, initializer));
  return id;
}

Id Shader::load_built_in(Word which, int count) {
  const Id variable = global(type_of(DType::u32, count), storage::Input);
  module.add(Section::decorations, Op::Decorate, {variable, decoration::BuiltIn, which});
  return emit(Op::Load, type_of(DType::u32, count), {variable});
}

Value Shader::constant(Number number, DType type) {
  const Id declared = type_of(type);
  if (type == DType::boolean)
    return {*this, module.declare(number.integer != 0 ? Op::ConstantTrue : Op::ConstantFalse, {}, declared), type};
  Operands words(words_in(type));
  store_element(type, words.data(), 0, number);
  return {*this, module.declare(Op::Constant, words, declared), type};
}

Value Shader::look_up(std::span<const std::uint32_t> table, const Value& index) {
  Operands entries;
  for (const std::uint32_t entry : table) entries.push_back(id_of(entry));
  const Id word = type_of(DType::u32);
  const Id array = module.declare(Op::TypeArray, {word, id_of(static_cast<Word>(table.size()))});
  const Id variable = local(array, {module.declare(Op::ConstantComposite, entries, array)});
  return emit(Op::Load, DType::u32, {emit(Op::AccessChain, pointer_to(word, storage::Function), {variable, index.id})});
}

Id Shader::emit(Op op, Id type, const Operands& operands) {
  const Id id = module.fresh_id();
  statement(op, joined({type, id}, operands));
  return id;
}

Value Shader::emit(Op op, DType type, const Operands& operands) {
  return {*this, emit(op, type_of(type), operands), type};
}

Id Shader::vector_of(const Values& parts) {
  Operands ids;
  for (const Value& each : parts) ids.push_back(each.id);
  return emit(Op::CompositeConstruct, type_of(parts.front().type, static_cast<int>(parts.size())), ids);
}

Values Shader::components(Id vector, DType type, int count) {
  Values parts;
  for (Word i = 0; i < static_cast<Word>(count); ++i) parts.push_back(emit(Op::CompositeExtract, type, {vector, i}));
  return parts;
}

void Shader::forbid_contraction(const Value& result) {
  module.add(Section::decorations, Op::Decorate, {result.id, decoration::NoContraction});
}

Operands Shader::shared_access(bool is_store) {
  const Word direction = is_store ? access::MakePointerAvailable : access::MakePointerVisible;
  return {direction | access::NonPrivatePointer, id_of(scope::Workgroup)};
}

Operands Shader::device_access(int bytes, Sharing sharing, bool is_store) {
  if (sharing == Sharing::none) return {access::Aligned, static_cast<Word>(bytes)};
  const Word direction = is_store ? access::MakePointerAvailable : access::MakePointerVisible;
  return {access::Aligned | direction | access::NonPrivatePointer, static_cast<Word>(bytes), id_of(scope_of(sharing))};
}

Id Shader::word_type(int bytes) {
  if (bytes >= 4) return type_of(DType::u32, bytes / 4);
  return type_of(bytes == 1 ? DType::u8 : DType::u16);
}

Values Shader::load(const Value& address, int bytes, Sharing sharing) {
  if (bytes > widest_access)
    return joined(load(address, widest_access, sharing), load(address + widest_access, bytes - widest_access, sharing));
  const Id type = word_type(bytes);
  const Id pointer = emit(Op::ConvertUToPtr, pointer_to(type, storage::PhysicalStorageBuffer), {address.id});
  const Id loaded = emit(Op::Load, type, joined({pointer}, device_access(bytes, sharing, false)));
  if (bytes > 4) return components(loaded, DType::u32, bytes / 4);
  return {bytes == 4 ? Value(*this, loaded, DType::u32) : emit(Op::UConvert, DType::u32, {loaded})};
}

void Shader::store(const Value& address, const Values& words, int bytes, Sharing sharing) {
  if (bytes > widest_access) {
    store(address, ferrule::part(words, 0, 4), widest_access, sharing);
    return store(address + widest_access, ferrule::part(words, 4, std::ssize(words)), bytes - widest_access, sharing);
  }
  const Id type = word_type(bytes);
  const Id pointer = emit(Op::ConvertUToPtr, pointer_to(type, storage::PhysicalStorageBuffer), {address.id});
  Id stored = words.front().id;
  if (bytes > 4) stored = vector_of(words);
  if (bytes < 4) stored = emit(Op::UConvert, type, {stored});
  statement(Op::Store, joined({pointer, stored}, device_access(bytes, sharing, true)));
}

Value Shader::atomic(Op op, const Value& address, DType type, const Values& values) {
  if (words_in(type) == 2) module.require(Capability::Int64Atomics);
  const Id pointer = emit(Op::ConvertUToPtr, pointer_to(type_of(type), storage::PhysicalStorageBuffer), {address.id});
  Operands operands{pointer, id_of(scope::Device), id_of(semantics::Relaxed)};
  if (op == Op::AtomicCompareExchange) operands.push_back(id_of(semantics::Relaxed));
  for (const Value& value : values) operands.push_back(typed(*this, value, type).id);
  return emit(op, type, operands);
}

Shared Shader::allocate_shared(int words, Cell cell) {
  SharedArray& array = shared_arrays_.try_emplace(cell, SharedArray{module.fresh_id()}).first->second;
  return {this, cell, std::exchange(array.words, array.words + round_up(words, vector_words))};
}

Shared Shader::scratch(int words) {
  auto& [memory, size] = scratch_;
  if (words <= size) return memory;
  // The last allocation can grow in place.
  if (size > 0 && memory.start + round_up(size, vector_words) == shared_arrays_.at(Cell::word).words)
    shared_arrays_.at(Cell::word).words = memory.start;
  scratch_ = {allocate_shared(words), words};
  return memory;
}

void Shader::barrier(Sharing sharing) {
  const Word memories = semantics::WorkgroupMemory | (sharing == Sharing::none ? 0 : semantics::UniformMemory);
  statement(Op::ControlBarrier,
            {id_of(scope::Workgroup), id_of(scope_of(sharing)), id_of(semantics::AcquireRelease | memories)});
}

Value Shader::shuffle(const Value& x, const Value& place, bool is_xor) {
  module.require(Capability::GroupNonUniformShuffle);
  Values words = to_words(x);
  for (Value& word : words) {
    word = emit(is_xor ? Op::GroupNonUniformShuffleXor : Op::GroupNonUniformShuffle, DType::u32,
                {id_of(scope::Subgroup), word.id, typed(*this, place, DType::u32).id});
  }
  return from_words(words, x.type);
}

void Shader::when(const Value& condition, const Action& then, const Action& otherwise) {
  if (!condition.shader) {
    if (const Action& taken = condition.number.integer != 0 ? then : otherwise) taken();
    return;
  }
  const Id merge = module.fresh_id();
  const Id yes = module.fresh_id();
  const Id no = otherwise ? module.fresh_id() : merge;
  statement(Op::SelectionMerge, {merge, 0});
  statement(Op::BranchConditional, {condition.id, yes, no});
  for (const auto& [label, action] : {std::pair(yes, &then), {no, &otherwise}}) {
    if (!*action) continue;
    statement(Op::Label, {label});
    (*action)();
    statement(Op::Branch, {merge});
  }
  statement(Op::Label, {merge});
}

// The test stands at the end. With it at the start, lavapipe runs the body once more with no thread active, and still
// does the loads whose addresses are the same for all threads.
void Shader::loop_while(const std::function<Value()>& condition, const Action& body, Unrolling unrolling) {
  has_loops_ = true;
  when(condition(), [&] {
    const Id header = module.fresh_id();
    const Id again = module.fresh_id();
    const Id merge = module.fresh_id();
    const auto go_on_to = [&](Id label) {
      statement(Op::Branch, {label});
      statement(Op::Label, {label});
    };
    go_on_to(header);
    statement(Op::LoopMerge, {merge, again, unrolling == Unrolling::none ? DontUnroll : 0});
    go_on_to(module.fresh_id());
    body();
    const Value continues = condition();
    go_on_to(again);
    statement(Op::BranchConditional, {continues.id, header, merge});
    statement(Op::Label, {merge});
  });
}

void Shader::loop(const Value& first, const Value& limit, const Value& step,
                  const std::function<void(const Value&)>& body, Unrolling unrolling) {
  DType type = first.shader ? first.type : DType::i32;
  if (limit.shader && words_in(limit.type) > words_in(type)) type = limit.type;
  const Variable counter(typed(*this, first, type));
  loop_while([&] { return counter.get() < limit; },
             [&] {
               const Value now = counter.get();
               body(now);
               counter.set(now + step);
             },
             unrolling);
}

void Shader::return_if(const Value& condition) {
  const Id leave = module.fresh_id();
  const Id stay = module.fresh_id();
  statement(Op::SelectionMerge, {stay, 0});
  statement(Op::BranchConditional, {condition.id, leave, stay});
  statement(Op::Label, {leave});
  statement(Op::Return, {});
  statement(Op::Label, {stay});
}

Schedule Shader::finish(Schedule schedule) {
  statement(Op::Return, {});
  statement(Op::FunctionEnd, {});
  int shared_bytes = 0;
  for (const auto& [cell, array] : shared_arrays_) {
    const int cell_words = Shared{this, cell}.cell_words();
    const Id type =
        module.declare(Op::TypeArray, {type_of(DType::u32, cell_words), id_of(std::max(array.words / cell_words, 1))});
    module.add(Section::globals, Op::Variable,
               {pointer_to(type, storage::Workgroup), interface_.emplace_back(array.variable), storage::Workgroup});
    shared_bytes += 4 * array.words;
  }
  ensure(shared_bytes <= target.shared_bytes(), "a shader takes more shared memory than devices have");
  schedule.needs = {.f64 = module.has(Capability::Float64), .i64_atomics = module.has(Capability::Int64Atomics)};
  const auto add = [&](Op op, const Operands& operands) { module.add(Section::preamble, op, operands); };
  add(Op::ExtInstImport, joined({glsl_set_}, words_of("GLSL.std.450")));
  add(Op::MemoryModel, {PhysicalStorageBuffer64, spirv::VulkanMemoryModel});
  add(Op::EntryPoint, joined(joined({GLCompute, main_}, words_of("main")), interface_));
  add(Op::ExecutionMode, {main_, mode::LocalSize, static_cast<Word>(threads), 1, 1});
  add(Op::ExecutionMode, {main_, mode::SignedZeroInfNanPreserve, 32});
  if (module.has(Capability::RoundingModeRTE)) {
    add(Op::ExecutionMode, {main_, mode::RoundingModeRTE, 16});
    add(Op::ExecutionMode, {main_, mode::SignedZeroInfNanPreserve, 16});
  }
  if (schedule.needs.f64) add(Op::ExecutionMode, {main_, mode::SignedZeroInfNanPreserve, 64});
  schedule.spirv = module.binary();
  return schedule;
}

}  // namespace ferrule::vulkan
