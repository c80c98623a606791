// The trainer, its options and its schedules.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include "ferrule/train.hpp"
#include "graph.hpp"
#include "model.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

using namespace train;
using Path = std::filesystem::path;

Hyperparameters to_hyperparameters(nb::handle mapping) {
  const auto get = [&](const char* name) -> std::optional<Schedule> {
    const nb::object value = mapping.attr("get")(name);
    if (value.is_none()) return std::nullopt;
    if (nb::isinstance<Schedule>(value)) return nb::cast<Schedule>(value);
    if (PyCallable_Check(value.ptr()) != 0) return nb::cast<std::function<double(std::int64_t)>>(value);
    return nb::cast<double>(value);
  };
  return {get("lr"), get("weight_decay"), get("momentum"), get("dampening"), get("beta1"), get("beta2"), get("eps")};
}

/// From a `ferrule.optim.Optimizer`.
Optimizer to_optimizer(nb::handle given) {
  const auto has = [&](const char* flag) { return nb::cast<bool>(given.attr("_flags").attr("get")(flag, false)); };
  Optimizer optimizer{nb::cast<Optimizer::Kind>(given.attr("_kind")),
                      to_hyperparameters(given.attr("_hyperparameters")),
                      {},
                      has("nesterov"),
                      has("amsgrad"),
                      has("decoupled_weight_decay"),
                      has("maximize")};
  for (const nb::handle group : given.attr("_groups"))
    optimizer.groups.push_back({nb::cast<Names>(group["params"]), to_hyperparameters(group)});
  return optimizer;
}

/// Calls `action(feeds, target, options)` without the GIL.
template <class Action>
auto with_batch(const nb::dict& arrays, nb::handle target, Action action) {
  Stream stream;
  const Feeds feeds = to_feeds(arrays, stream);
  const auto tensor = target.is_none() ? std::nullopt : std::optional(to_tensor(nb::str("target"), target, stream));
  return without_gil([&] { return action(feeds, tensor, RunOptions{handle_of(stream)}); });
}

void bind_trainer(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Trainer>(module, "Trainer")
      .def("__init__",
           [](Trainer* self, nb::handle model, const nb::kwargs& given) {
             // Not a cast to an optional: for that, GCC tries Job's private constructor, whose argument is incomplete.
             const nb::object job = given["job"];
             const TrainerOptions options{nb::cast<std::variant<std::string, Measure>>(given["loss"]),
                                          nb::cast<std::string>(given["output"]),
                                          nb::cast<std::map<std::string, Measure>>(given["metrics"]),
                                          to_optimizer(given["optimizer"]),
                                          nb::cast<std::int64_t>(given["accumulate"]),
                                          nb::cast<std::optional<double>>(given["clip_norm"]),
                                          nb::cast<Names>(given["trained"]),
                                          nb::cast<Names>(given["frozen"]),
                                          job.is_none() ? std::nullopt : std::optional(nb::cast<const Job&>(job)),
                                          nb::cast<CompileOptions>(given["compile_options"])};
             without_gil([&, source = to_source(model)] { new (self) Trainer(source, options); });
           })
      .def(
          "step",
          [](const Trainer& self, const nb::dict& feeds, nb::handle target) {
            return with_batch(feeds, target, [&](const auto&... batch) { return self.step(batch...); });
          },
          nb::arg(), nb::arg().none())
      .def(
          "evaluate",
          [](const Trainer& self, const nb::dict& feeds, nb::handle target) {
            with_batch(feeds, target, [&](const auto&... batch) { self.evaluate(batch...); });
          },
          nb::arg(), nb::arg().none())
      .def(
          "profile",
          [](const Trainer& self, const nb::dict& feeds, nb::handle target) {
            return profile_records(with_batch(feeds, target, [&](const Feeds& named, const auto& tensor, RunOptions) {
              return self.profile(named, tensor);
            }));
          },
          nb::arg(), nb::arg().none())
      .def("finish_step", &Trainer::finish_step, unlocked)
      .def("finish_evaluation", &Trainer::finish_evaluation, unlocked)
      .def("save", &Trainer::save, unlocked)
      .def("resume", &Trainer::resume, unlocked)
      .def(
          "export",
          [](const Trainer& self, const Path& path, const Path& constants_dir) {
            self.export_to(path, {constants_dir});
          },
          unlocked)
      .def("params",
           [](const Trainer& self) {
             nb::dict arrays;
             for (const auto& [name, tensor] : without_gil([&] { return self.params(); }))
               arrays[to_str(name)] = to_numpy(tensor);
             return arrays;
           })
      .def("trained",
           [](const Trainer& self) {
             nb::list names;
             for (const std::string& name : without_gil([&] { return self.trained(); })) names.append(to_str(name));
             return names;
           })
      .def("inputs", [](const Trainer& self) { return tensor_records(self.inputs()); })
      .def("status",
           [](const Trainer& self) {
             const auto [steps, pending, lr, gradient_norm] = without_gil([&] { return self.status(); });
             return nb::make_tuple(steps, pending, lr, gradient_norm);
           })
      .def(
          "reports",
          [](const Trainer& self) {
            std::map<std::string, std::string> texts;
            for (const auto& [name, report] : self.reports()) texts[name] = to_json(report);
            return texts;
          },
          unlocked);
}

}  // namespace

void bind_training(nb::module_& module) {
  using enum Optimizer::Kind;
  nb::enum_<Optimizer::Kind>(module, "OptimizerKind")
      .value("sgd", sgd)
      .value("adam", adam)
      .value("adamw", adamw)
      .value("radam", radam);
  nb::class_<Schedule>(module, "Schedule").def("__call__", [](const Schedule& self, std::int64_t step) {
    return self.at(step);
  });
  module.def("cosine_schedule", cosine_schedule)
      .def("linear_schedule", linear_schedule)
      .def("step_schedule", step_schedule);
  nb::class_<Job>(module, "Job", "The processes that mpirun or Slurm started, which train one model on different data.")
      .def_static("join", &Job::join, nb::arg("timeout_seconds") = 1800.0)
      .def_prop_ro("rank", &Job::rank)
      .def_prop_ro("size", &Job::size)
      .def_prop_ro("local_rank", &Job::local_rank)
      .def("any", &Job::any, nb::call_guard<nb::gil_scoped_release>());
  bind_trainer(module);
}

}  // namespace ferrule::python
