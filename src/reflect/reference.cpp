#include "reflect/reference.hpp"

#include <algorithm>

#include "compiler/stages.hpp"
#include "interpreter/interpreter.hpp"
#include "runtime/stages.hpp"

namespace ferrule::detail {
namespace {

class Interpreted final : public runtime::Executable {
 public:
  explicit Interpreted(ir::Graph graph) : graph_(std::move(graph)) {}

  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<Tensor> states,
                          const runtime::RunContext&) const override {
    std::vector<Tensor> fed(inputs.begin(), inputs.end());
    fed.insert(fed.end(), states.begin(), states.end());
    std::vector<Tensor> results = ir::interpret(graph_, fed);
    std::ranges::move(std::span(results).last(states.size()), states.begin());
    results.resize(results.size() - states.size());
    return results;
  }

 private:
  ir::Graph graph_;
};

/// The same stages as compiled code has, each with its graph in place of code.
class Reference final : public runtime::Executable {
 public:
  explicit Reference(const ir::Graph& graph)
      : sequence_(compiler::compile_in_stages(graph, {[](const ir::Graph& stretch) {
                                                        return runtime::Stretch{
                                                            .code_owner = std::make_shared<ir::Graph>(stretch)};
                                                      },
                                                      [](const ir::Node&) {}})),
        stages_(load_stages(
            sequence_,
            [](const runtime::Stretch& stretch) {
              return std::make_unique<Interpreted>(*static_cast<const ir::Graph*>(stretch.code_owner.get()));
            },
            [](const Tensor& tensor, Device, void*) { return tensor; }, {})) {}

  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<Tensor> states,
                          const runtime::RunContext& context) const override {
    return stages_->run(inputs, states, context);
  }

 private:
  const runtime::Sequence sequence_;
  const std::unique_ptr<runtime::Executable> stages_;
};

}  // namespace

std::unique_ptr<runtime::Executable> reference_for(const ir::Graph& graph) {
  return std::make_unique<Reference>(graph);
}

}  // namespace ferrule::detail
