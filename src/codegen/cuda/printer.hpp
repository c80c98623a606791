// Prints a kernel's body as CUDA C++, for the skeletons to call. No name from a model ever appears in it.
#pragma once

#include <fmt/format.h>

#include <map>

#include "codegen/gpu/lanes.hpp"

namespace ferrule::cuda {

/// As the prelude spells them.
std::string memory_type(DType dtype);
std::string register_type(DType dtype);
std::string literal(Number number, DType dtype);
std::string operation(Scalar op, DType from, DType to, const std::vector<std::string>& operands);

class Code {
 public:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    add(fmt::format(format, std::forward<Args>(args)...));
  }
  /// Indents by the braces that open at the end of a line, and close at its start.
  void add(const std::string& line);
  std::string fresh_name() { return fmt::format("v{}", names_++); }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  int depth_ = 0;
  int names_ = 0;
};

/// Prints what one thread does for one group of lanes, on demand. A value that differs between lanes is an array.
/// It remembers what it has printed, so each scope works on a copy.
class BodyPrinter {
 public:
  BodyPrinter(Code& code, const lir::Vectorized& body, int lanes) : code_(code), body_(body), lanes_(lanes) {}

  /// A copy in which a coordinate is this variable. `is_narrow` says that it is an `int` whatever its extent.
  BodyPrinter with(Expr coordinate, const std::string& name, bool is_narrow = false) const;
  /// A copy in which the coordinates from `first` on are the row-major position of `offset` in `extents`.
  BodyPrinter at_offset(const std::string& offset, const Exprs& extents, int first) const;

  std::string index(Expr e);
  /// The same, in two sums, so that the one without `leaf` can be hoisted out of its loop.
  std::string index_split_by(Expr e, Expr leaf);
  /// An expression for lane `lane`.
  std::string value(int instruction);
  void set(int instruction, const std::string& text) { values_[instruction] = text; }
  /// `total` with one more term of a reduction, for lane `lane`.
  std::string with_term(const lir::Instruction& reduction, int term, const std::string& total);
  /// Runs a statement for each `lane`.
  void each_lane(const std::string& statement);

  /// Declares the values of a store as a pack, and gives its name.
  std::string result(int store = 0);
  void store(const std::string& result, int store = 0);
  /// Computes all of these before it stores the first, since one may write over what another loads.
  void store_all(const std::vector<int>& stores);

 private:
  struct Index {
    std::string text;
    bool is_narrow;
  };
  Index sum(Expr e);
  Index atom(const sym::Atom& atom);
  std::string all_pass(const Exprs& guards);
  bool is_packed(const lir::Access& access) const { return gpu::is_packed(body_, lanes_, access); }
  std::string load(int id);
  std::string define(int id, const std::string& expression);

  Code& code_;
  const lir::Vectorized& body_;
  int lanes_;
  sym::AtomMap<Index> coordinates_;
  std::map<int, std::string> values_;
};

using gpu::lanes_for;

/// Opens `struct Problem` with the kernel's `Arguments` as its base, and `Result` for the pack of its first store.
void open_problem(Code& code, const lir::Kernel& kernel, int lanes);
/// Closes it, and defines the kernel, which is named `kernel`.
void close_problem(Code& code, const lir::Kernel& kernel, int threads, int blocks_per_sm, const std::string& statement,
                   bool takes_tensor_maps = false);

}  // namespace ferrule::cuda
