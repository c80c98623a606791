// Takes out of a kernel what need not be in its code, so that launches which differ only in that share one kernel.
#pragma once

#include "kernel/task.hpp"

namespace ferrule::lir {

/// Renames the model's sizes to `parameter(0)` and so on, in the order that it meets them.
class Arguments {
 public:
  explicit Arguments(const Task& task) : offsets_(task.offsets) {}

  Kernel renamed(Kernel kernel);
  sym::Substitution renaming();

  Exprs values;  ///< For each parameter, in the model's symbols.

 private:
  Expr parameter_for(const Expr& value);
  Expr in_place_of_derived(const sym::Atom& size);

  std::map<std::string, Expr> offsets_;
  Exprs keys_;
};

}  // namespace ferrule::lir
