// A compiled graph as plain data: buffers, kernels, and the steps that fill the one with the other.
//
// Sizes are expressions. Most of their symbols get their values from a run's inputs. A *late* symbol gets its value
// from a step, such as the count of a NonZero.
#pragma once

#include <memory>
#include <variant>

#include "sym/sizes.hpp"

namespace ferrule::runtime {

class Archive;

using sym::Port;
using sym::Requirement;
using sym::Sizes;

constexpr int no_buffer = -1;

struct Buffer {
  enum class Kind : std::uint8_t { input, output, state, constant, temporary };
  Kind kind;
  int position = 0;  ///< Among those of its kind. Temporaries have none.
  DType dtype;
  Expr elements;
  /// Whether it gets its memory only when a step needs it: its size is late, or only one side of a branch uses it.
  bool is_late = false;

  Expr bytes() const { return elements * static_cast<Int>(size_of(dtype)); }
};

struct Constant {
  Tensor value;
  Int offset = 0;  ///< In an artifact's constants file.
};

/// How a device runs a kernel. Only that device's code generator and driver know what is in it.
struct Code {
  virtual ~Code() = default;
  virtual Device::Kind device() const = 0;
  /// Writes its fields, or reads them.
  virtual void fields(Archive& archive) = 0;
};

/// Its arguments are 64-bit words: the addresses of its buffers, its scalars, the address of the run's `IndexError`,
/// and the number of its first site. Its expressions are over `parameter(0)` and so on, which stand for the scalars.
struct Kernel {
  /// What it does with one of its buffers.
  struct Use {
    int loads = 0;  ///< For each position.
    int stores = 0;
  };

  std::string kind;
  Exprs extents;
  int outer_axes = 0;  ///< If one of the first so many is empty, it has nothing to do.
  std::vector<Use> uses;
  bool is_atomic = false;  ///< Whether several positions may update one element.
  // For profiles.
  Expr multiplications;
  DType multiplies = DType::f32;

  std::shared_ptr<Code> code;
};

/// Written by a kernel that meets a bad index.
struct IndexError {
  Int site_plus_one = 0;
  Int index = 0;
  Int extent = 0;
};

// A run that only has its indices to wait for waits for just the launches that check them, if those are so few of so
// many.
constexpr std::size_t most_awaited_launches = 12;
constexpr std::size_t least_unawaited_launches = 64;

struct Launch {
  int kernel = 0;
  std::vector<int> buffers;
  Exprs scalars;
  int first_site = 0;
  std::vector<std::string> sources;  ///< The user's nodes that it computes.
  std::string_view reason;           ///< Why it is a launch of its own. An artifact does not keep this.
};

/// A basic block: launches that the device runs one after another, with nothing for the host to do in between.
struct Block {
  std::vector<Launch> launches;
  /// Those that could not be checked when the run started.
  std::vector<Requirement> requirements;
  Exprs late_symbols;
  /// The late buffers that no other step uses, in rising order.
  std::vector<int> locals;
};

/// A buffer, seen as a row-major tensor.
struct Operand {
  int buffer = no_buffer;
  Exprs shape;
  /// Where a step writes it: the axes whose extents are symbols that get their values then.
  std::vector<int> defined_axes;
};

/// An integer or a flag: the one element of a buffer, or else an expression.
struct ScalarOperand {
  int buffer = no_buffer;
  Expr value;

  bool is_always_true() const { return buffer == no_buffer && value == 1; }
};

/// Within one buffer it moves nothing, and only defines symbols.
struct Copy {
  Operand from;
  Operand to;
};

/// See `host_functions.hpp`.
struct Call {
  std::string source;
  std::string function;
  std::vector<Operand> operands;
  Operand result;
};

struct Step;
using Steps = std::vector<Step>;

/// Both sides leave their results in the same buffers.
struct Branch {
  std::string source;
  ScalarOperand condition;
  Steps then_steps;
  Steps else_steps;
};

struct Loop {
  /// The body reads `current` and writes `next`, which are one buffer if it updates the value in place. Earlier steps
  /// put the first value in `current`, and later ones find the last there.
  struct Carried {
    Operand current;
    Operand next;
  };
  /// What the body leaves in `piece` becomes one row of `stack`.
  struct Collected {
    Operand piece;
    Operand stack;
  };

  std::string source;
  ScalarOperand trips;  ///< The most iterations.
  ScalarOperand starts;
  ScalarOperand continues;    ///< Read after each iteration.
  int iteration = no_buffer;  ///< Holds the iteration's number, if the body needs it.
  Steps body;
  std::vector<Carried> carried;
  std::vector<Collected> collected;
  /// Whether every iteration has the same sizes.
  bool is_uniform = true;
};

struct Step {
  std::variant<Block, Copy, Call, Branch, Loop> action;
  /// The late temporaries that nothing needs afterwards.
  std::vector<int> releases;
};

/// An output that is written over an input.
struct Donation {
  int output = 0;
  int input = 0;
};

struct Program {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Requirement> requirements;
  std::vector<Buffer> buffers;
  std::vector<Constant> constants;
  std::vector<Kernel> kernels;
  Steps steps;
  /// For each place that checks an index, the user's node.
  std::vector<std::string> sites;
  std::vector<std::string> copied_states;
  std::vector<Donation> donations;
  Int arena_alignment = 64;
};

/// The symbol that stands for a kernel's `number`th scalar.
Expr parameter(int number);
int parameter_number(const sym::Atom& symbol);
/// The value of an expression over a kernel's parameters.
Int evaluate_for(const Expr& e, std::span<const Int> scalars);

/// The number of an input's, an output's or a state's buffer.
int buffer_of(const std::vector<Buffer>& buffers, Buffer::Kind kind, int position);

/// Visits each step, and then those inside it.
void for_each_step(const Steps& steps, const std::function<void(const Step&)>& visit);
void for_each_launch(const Steps& steps, const std::function<void(const Launch&)>& visit);

}  // namespace ferrule::runtime
