#include "runtime/preparation.hpp"

#include <mutex>

#include "graph/graph.hpp"

namespace ferrule::runtime {
namespace {

using Tensors = std::vector<Tensor>;

class Prepared final : public Executable {
 public:
  Prepared(std::unique_ptr<Executable> run, std::unique_ptr<Executable> prepare, Ints positions, Transfer transfer,
           Device device)
      : run_(std::move(run)),
        prepare_(std::move(prepare)),
        positions_(std::move(positions)),
        transfer_(std::move(transfer)),
        device_(device) {}

  Tensors run(std::span<const Tensor> inputs, std::span<Tensor> states, const RunContext& context) const override {
    return run_->run(ir::joined(Tensors(inputs.begin(), inputs.end()), results_for(context)), states, context);
  }

 private:
  Tensors results_for(const RunContext& context) const {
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
  const Transfer transfer_;
  const Device device_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Tensors> prepared_for_;
  mutable Tensors results_;
};

}  // namespace

std::unique_ptr<Executable> with_preparation(std::unique_ptr<Executable> run, std::unique_ptr<Executable> prepare,
                                             Ints positions, Transfer transfer, Device device) {
  return std::make_unique<Prepared>(std::move(run), std::move(prepare), std::move(positions), std::move(transfer),
                                    device);
}

}  // namespace ferrule::runtime
