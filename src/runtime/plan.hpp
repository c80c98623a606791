// A compiled model as plain data. The compiler makes it, an artifact stores it, and an `Instance` runs it.
#pragma once

#include "runtime/device.hpp"

namespace ferrule::runtime {

/// The model's program for some of its sizes.
struct Case {
  Program program;
  /// Host code that computes the program's last inputs from the params, whenever one of those has changed.
  std::optional<Program> preparation;
};

struct Param {
  Port port;
  std::optional<Constant> initial;
};

struct Plan {
  Target target;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Port> states;
  std::vector<Param> params;
  /// Whether only preparations take the params. Otherwise they are the programs' last inputs.
  bool hoists_params = false;
  std::vector<std::string> donated_inputs;
  /// The first whose fixed sizes the inputs have is run. The last is the general one.
  std::vector<Case> cases;
  std::string notes;
  /// If the constants are mapped: throws `ArtifactError` once their file has changed.
  std::function<void()> check_constants;
};

template <class MaybeConstPlan, class Visit>
void for_each_program(MaybeConstPlan& plan, const Visit& visit) {
  for (auto& each : plan.cases) {
    visit(each.program);
    if (each.preparation) visit(*each.preparation);
  }
}

template <class Visit>
void for_each_constant(Plan& plan, const Visit& visit) {
  for_each_program(plan, [&](Program& program) {
    for (Constant& constant : program.constants) visit(constant);
  });
  for (Param& param : plan.params) {
    if (param.initial) visit(*param.initial);
  }
}

}  // namespace ferrule::runtime
