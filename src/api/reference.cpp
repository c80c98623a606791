#include "api/reference.hpp"

#include <algorithm>

#include "compiler/stages.hpp"
#include "interpreter/interpreter.hpp"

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

}  // namespace

std::unique_ptr<runtime::Executable> reference_for(const ir::Graph& graph) {
  return compiler::compile_in_stages(
      graph, {.compile = [](const ir::Graph& stretch) { return std::make_unique<Interpreted>(stretch); },
              .note_host_op = [](const ir::Node&) {},
              .transfer = [](const Tensor& tensor, Device, void*) { return tensor; }});
}

}  // namespace ferrule::detail
