// The host's side of LIR: buffers, and the kernel launches that fill them.
#pragma once

#include <map>

#include "graph/sizes.hpp"
#include "kernel/kernel.hpp"

namespace ferrule::lir {

struct Buffer {
  enum class Kind : std::uint8_t { input, output, state, constant, temporary };
  Kind kind;
  int position = 0;  ///< Among those of its kind. Temporaries have none.
  DType dtype;
  Expr elements;

  Expr bytes() const { return elements * static_cast<Int>(size_of(dtype)); }
};

/// A kernel's arguments are 64-bit words: its buffers, its sizes, the address of the run's `IndexError`, and the
/// number of its first site.
struct Step {
  int kernel = 0;
  std::vector<int> buffers;
  Exprs sizes;
  int first_site = 0;
  std::vector<std::string> sources;
  std::string_view stored_because;
};

/// Written by a kernel that meets a bad index.
struct IndexError {
  Int site_plus_one = 0;
  Int index = 0;
  Int extent = 0;
};

struct Program {
  std::vector<ir::Port> inputs;
  std::vector<ir::Port> outputs;
  std::vector<ir::Requirement> requirements;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Step> steps;
  /// For each place that checks an index, the user's node.
  std::vector<std::string> sites;
  std::vector<std::string> copied_states;
  /// For each output that is written over a donated input, that input.
  std::map<int, int> donors;
  Int arena_alignment = 64;
};

std::string to_string(const Program& program);

}  // namespace ferrule::lir
