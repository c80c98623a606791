#include "compiler/hoisting.hpp"

#include <algorithm>
#include <mutex>

#include "ops/ops.hpp"
#include "ops/params.hpp"

namespace ferrule::compiler {
namespace {

using Tensors = std::vector<Tensor>;

bool depends_on_params(ir::Value value) {
  std::set<ir::Value> seen;
  for (ir::Values pending{value}; !pending.empty();) {
    const ir::Value next = pending.back();
    pending.pop_back();
    if (next->is(ir::op::hoisted)) return true;
    if (seen.insert(next).second) pending.insert(pending.end(), next->inputs.begin(), next->inputs.end());
  }
  return false;
}

class Prepared final : public runtime::Executable {
 public:
  Prepared(std::unique_ptr<Executable> run, std::unique_ptr<Executable> prepare, Ints positions,
           runtime::Transfer transfer, Device device)
      : run_(std::move(run)),
        prepare_(std::move(prepare)),
        positions_(std::move(positions)),
        transfer_(std::move(transfer)),
        device_(device) {}

  Tensors run(std::span<const Tensor> inputs, std::span<Tensor> states,
              const runtime::RunContext& context) const override {
    return run_->run(ir::joined(Tensors(inputs.begin(), inputs.end()), results_for(context)), states, context);
  }

 private:
  Tensors results_for(const runtime::RunContext& context) const {
    const std::scoped_lock lock(mutex_);
    if (context.params == prepared_for_) return results_;
    Tensors params;
    for (const Int position : positions_) params.push_back(context.params->at(position));
    Tensors results = prepare_->run(params, {}, {});
    for (Tensor& result : results) result = transfer_(result, device_, context.stream);
    prepared_for_ = context.params;
    return results_ = results;
  }

  const std::unique_ptr<Executable> run_;
  const std::unique_ptr<Executable> prepare_;
  const Ints positions_;
  const runtime::Transfer transfer_;
  const Device device_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Tensors> prepared_for_;
  mutable Tensors results_;
};

}  // namespace

ir::Graph with_params_hoisted(const ir::Graph& graph) {
  const ir::Values params = params_of(graph);
  return replace_params(graph, [&](ir::Builder& b, const ir::Node& param) {
    const Int position = std::ranges::find(params, &param) - params.begin();
    return b.add(ir::op::hoisted, {}, {{"position", position}, {"dtype", param.dtype()}, {"shape", param.shape()}});
  });
}

ir::Graph split_off_hoisted(lir::Lowered& lowered) {
  ir::Builder builder("prepare", true);
  lir::Program& program = lowered.program;
  std::vector<lir::Constant> frozen;
  for (lir::Buffer& buffer : program.buffers) {
    if (buffer.kind != lir::Buffer::Kind::constant) continue;
    const auto [value, storage] = lowered.constants[buffer.position];
    if (!depends_on_params(value)) {
      buffer.position = static_cast<int>(frozen.size());
      frozen.push_back({value, storage});
      continue;
    }
    buffer.kind = lir::Buffer::Kind::input;
    buffer.position = static_cast<int>(program.inputs.size());
    program.inputs.push_back({fmt::format("hoisted {}", buffer.position), {storage, value->shape()}});
    builder.set_source(value->source);
    builder.declare_output(program.inputs.back().name, cast(builder, builder.local(value), storage));
  }
  lowered.constants = frozen;
  return rewrite(builder.graph(), [](ir::Builder& b, const ir::Node& old, const ir::Values&) {
    return old.is(ir::op::hoisted) ? input(b, std::to_string(old.get<Int>("position")), old.type) : nullptr;
  });
}

std::unique_ptr<runtime::Executable> with_preparation(std::unique_ptr<runtime::Executable> run,
                                                      std::unique_ptr<runtime::Executable> prepare, Ints positions,
                                                      runtime::Transfer transfer, Device device) {
  return std::make_unique<Prepared>(std::move(run), std::move(prepare), std::move(positions), std::move(transfer),
                                    device);
}

}  // namespace ferrule::compiler
