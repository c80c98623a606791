#include "train/program.hpp"

namespace ferrule::train {
namespace {

ir::Type type_of(const Tensor& tensor) { return {tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}}; }

}  // namespace

ir::Value Draft::given(const std::string& name, const ir::Type& type) {
  ensure(read_.empty(), "an input comes after the store's tensors");
  ++given_;
  return input(b, name, type);
}

ir::Value Draft::read(const std::string& name, const Tensor& tensor) {
  read_.push_back(tensor);
  return input(b, name, type_of(tensor));
}

ir::Value Draft::updated(const std::string& name, const Tensor& tensor) {
  updated_.push_back(tensor);
  return state(b, name, type_of(tensor));
}

Program::Program(const Draft& draft, const CompileOptions& options, const Store& store)
    : compiled_(
          [&] {
            const ir::Graph& graph = draft.b.graph();
            if (graph.inputs.size() != draft.given_ + draft.read_.size() ||
                graph.states.size() != draft.updated_.size())
              fail("a loss or a metric cannot declare inputs, params or states. Put them in the model");
            return without_dead_nodes(graph);
          }(),
          options),
      store_(store),
      read_(draft.read_),
      updated_(draft.updated_) {}

std::vector<Tensor> Program::run(const std::vector<Tensor>& given, void* stream,
                                 const std::function<void()>& undo) const {
  runtime::SessionState state{.tensors = updated_};
  try {
    return compiled_.instance().run(ir::joined(given, read_), state, {store_.device, stream});
  } catch (...) {
    if (state.is_torn && undo) undo();
    throw;
  }
}

std::vector<KernelProfile> Program::profile(const std::vector<Tensor>& given) const {
  runtime::SessionState scratch;
  return ferrule::detail::median_profile([&](std::vector<KernelProfile>* profile) {
    compiled_.instance().run(ir::joined(given, read_), scratch, {.profile = profile});
  });
}

CompileOptions in_full_precision(const CompileOptions& options) {
  return CompileOptions(options).precision(Precision::f32).policy({});
}

}  // namespace ferrule::train
