// One compute shader: its threads, memory and control flow. Schedules are C++ that calls this, so their own loops are
// unrolled, and those that they make with `loop` are not.
#pragma once

#include <functional>

#include "codegen/vulkan/value.hpp"
#include "runtime/devices/vulkan/code.hpp"

namespace ferrule::vulkan {

/// A value that changes. Drivers keep it in a register.
class Variable {
 public:
  explicit Variable(const Value& initial);
  Value get() const;
  void set(const Value& value) const;

 private:
  Shader* shader_;
  spirv::Id pointer_;
  DType type_;
};
using Variables = std::vector<Variable>;
Variables variables(Int count, const Value& initial);
Values values_of(const Variables& list);
void set_all(const Variables& list, const Values& values);

/// How shared memory is declared. Only in vectors of four words does a driver know that it may move four at once.
enum class Cell : std::uint8_t { word, vector };
constexpr int vector_words = 4;

/// Part of the workgroup's shared memory. Indices count words, and a 64-bit value takes two. Among vectors, any
/// multiple of four words that are loaded or stored together must start at one.
struct Shared {
  Shader* shader;
  Cell cell;
  int start;

  Shared after(int words) const { return {shader, cell, start + words}; }
  int cell_words() const { return cell == Cell::vector ? vector_words : 1; }
  /// To the cell that starts there.
  spirv::Id cell_pointer(const Value& index) const;
  spirv::Id word_pointer(const Value& index) const;
  Value load(const Value& index, DType type = DType::u32) const;
  Values load_words(const Value& index, int count) const;
  void store(const Value& index, const Value& value) const;
  void store(const Value& index, const Values& words) const;
  /// Gives the old word.
  Value update_atomically(spirv::Op op, const Value& index, const Value& operand) const;
};

/// Which other threads must see an access to device memory, after a barrier.
enum class Sharing : std::uint8_t { none, workgroup, device };

/// Whether a driver may unroll a loop. That of a long body only costs time to compile.
enum class Unrolling : std::uint8_t { allowed, none };

class Shader {
 public:
  /// `thread_count` is a multiple of the subgroup size.
  Shader(const Target& chosen, int thread_count);
  Shader(const Shader&) = delete;
  Shader& operator=(const Shader&) = delete;

  const Target target;
  const int threads;
  spirv::Module module;
  /// Both are u32. The threads of a subgroup have consecutive numbers.
  Value thread;
  Value workgroup;
  /// Of a split sum: this workgroup's part, and their number. Both are i32.
  Value part;
  Value parts;
  /// The address that is the push constant.
  Value arguments;

  Value constant(Number number, DType type);
  Value number(double value, DType type) { return constant(number_of(value, type), type); }
  /// An entry of a constant table.
  Value look_up(std::span<const std::uint32_t> table, const Value& index);

  /// Device memory moves as u32 words, of which the last may be only its low 1 or 2 bytes. The address is aligned to
  /// the size, or to 16 bytes.
  Values load(const Value& address, int bytes, Sharing sharing = Sharing::none);
  void store(const Value& address, const Values& words, int bytes, Sharing sharing = Sharing::none);
  /// On a u32 or a u64 in device memory. Gives the old value.
  Value atomic(spirv::Op op, const Value& address, DType type, const Values& operands);

  Shared allocate_shared(int words, Cell cell = Cell::word);
  /// The same memory for each caller, who must leave it with a barrier.
  Shared scratch(int words);
  void barrier(Sharing sharing = Sharing::none);
  /// The value of the thread in this subgroup whose place is `place`, or with `is_xor` differs from ours in its bits.
  Value shuffle(const Value& x, const Value& place, bool is_xor);

  using Action = std::function<void()>;
  void when(const Value& condition, const Action& then, const Action& otherwise = {});
  void loop_while(const std::function<Value()>& condition, const Action& body, Unrolling unrolling = Unrolling::none);
  /// The counter has the wider type of `first` and `limit`, or is i32 if both are plain numbers.
  void loop(const Value& first, const Value& limit, const Value& step, const std::function<void(const Value&)>& body,
            Unrolling unrolling = Unrolling::none);
  void return_if(const Value& condition);
  bool has_loops() const { return has_loops_; }

  /// Ends the shader, and fills in its code and what it needs.
  Schedule finish(Schedule schedule);

  // For `Value`, and for instructions that it lacks.
  spirv::Id type_of(DType type, int components = 1);
  spirv::Id id_of(spirv::Word literal) { return constant({.integer = literal}, DType::u32).id; }
  spirv::Id emit(spirv::Op op, spirv::Id type, const spirv::Operands& operands);
  Value emit(spirv::Op op, DType type, const spirv::Operands& operands);
  void statement(spirv::Op op, const spirv::Operands& operands) { module.add(spirv::Section::code, op, operands); }
  spirv::Id local(spirv::Id type, const spirv::Operands& initializer = {});
  spirv::Id vector_of(const Values& components);
  Values components(spirv::Id vector, DType type, int count);
  spirv::Id glsl_set() const { return glsl_set_; }
  void forbid_contraction(const Value& result);
  /// The memory operands of an access that the workgroup sees.
  spirv::Operands shared_access(bool is_store);

 private:
  friend Shared;
  spirv::Id pointer_to(spirv::Id type, spirv::Word storage);
  spirv::Id global(spirv::Id type, spirv::Word storage);
  spirv::Id load_built_in(spirv::Word which, int components);
  spirv::Id word_type(int bytes);
  spirv::Operands device_access(int bytes, Sharing sharing, bool is_store);

  spirv::Id main_;
  spirv::Id glsl_set_;
  spirv::Operands interface_;
  struct SharedArray {
    spirv::Id variable;
    int words = 0;
  };
  std::map<Cell, SharedArray> shared_arrays_;
  bool has_loops_ = false;
  std::pair<Shared, int> scratch_{};
};

}  // namespace ferrule::vulkan
