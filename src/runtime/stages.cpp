#include "runtime/stages.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/interrupt.hpp"
#include "runtime/host_functions.hpp"

namespace ferrule::runtime {
namespace {

using ir::joined;
using ir::part;
using ir::Sizes;
using ir::Type;
using Tensors = std::vector<Tensor>;

class Staged final : public Executable {
 public:
  Staged(const Sequence& sequence, const LoadStretch& load, Transfer transfer, Device device)
      : sequence_(sequence), transfer_(std::move(transfer)), device_(device) {
    load_all(sequence, load);
  }

  Tensors run(std::span<const Tensor> inputs, std::span<Tensor> states, const RunContext& context) const override {
    Tensors fed(inputs.begin(), inputs.end());
    fed.insert(fed.end(), states.begin(), states.end());
    Tensors results = run_sequence(sequence_, fed, Sizes(sequence_.ports, fed, {}), context);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool is_state = i + states.size() >= results.size();
      // The caller may write to an output, so each result needs memory of its own.
      const auto shares = [&](const Tensor& other) { return other.data() == results[i].data(); };
      if (std::ranges::any_of(fed, shares) || std::ranges::any_of(std::span(results).subspan(i + 1), shares))
        results[i] = stacked({results[i]}, results[i].shape(), context);
      results[i] = transfer_(results[i], is_state ? device_ : context.outputs_on, context.stream);
    }
    std::ranges::move(std::span(results).last(states.size()), states.begin());
    results.resize(results.size() - states.size());
    return results;
  }

 private:
  using Context = RunContext;

  void load_all(const Sequence& sequence, const LoadStretch& load) {
    for (const Stage& stage : sequence.stages) {
      if (stage.code) code_[&stage] = load(*stage.code);
      if (stage.op == Stage::Op::call) functions_[&stage] = host_function(stage.function, stage.operands.size());
      for (const Sequence& region : stage.regions) load_all(region, load);
    }
  }

  Tensor on_host(const Tensor& tensor, const Context& context) const { return transfer_(tensor, {}, context.stream); }
  Int integer(const Tensor& tensor, const Context& context) const {
    return element(on_host(tensor, context), 0).integer;
  }

  Tensor stacked(const Tensors& pieces, const Ints& shape, const Context& context) const {
    Tensor result(pieces.front().dtype(), shape);
    auto* next = static_cast<std::byte*>(result.data());
    for (const Tensor& piece : pieces) {
      if (piece.shape() != pieces.front().shape()) {
        fail<InputError>("a loop collects the shapes {} and {}", pieces.front().shape(), piece.shape());
      }
      if (piece.bytes() > 0) std::memcpy(next, on_host(piece, context).data(), piece.bytes());
      next += piece.bytes();
    }
    return result;
  }

  Tensors run_loop(const Stage& stage, Tensors operands, const Sizes& sizes, const Context& context) const {
    const Sequence& body = stage.regions.front();
    const Int trips = integer(operands[0], context);
    bool keep_going = integer(operands[1], context) != 0;
    Tensors arguments = part(operands, 1, std::ssize(operands));
    std::vector<Tensors> collected(body.outputs.size() - 1 - stage.carried);
    for (Int iteration = 0; iteration < trips && keep_going; ++iteration) {
      allow_interrupt();
      arguments[0] = scalar_tensor(DType::i64, {.integer = iteration});
      const Tensors step = run_sequence(body, arguments, sizes, context);
      keep_going = integer(step[0], context) != 0;
      std::copy_n(step.begin() + 1, stage.carried, arguments.begin() + 1);
      for (std::size_t i = 0; i < collected.size(); ++i) collected[i].push_back(step[1 + stage.carried + i]);
    }
    Tensors results = part(arguments, 1, stage.carried + 1);
    for (const Tensors& pieces : collected) {
      if (!pieces.empty()) {
        results.push_back(stacked(pieces, joined({std::ssize(pieces)}, pieces.front().shape()), context));
        continue;
      }
      const Type& each = body.output_types[results.size() + 1];
      Ints shape{0};
      for (const Expr& extent : each.shape) shape.push_back(sizes.knows(extent) ? sizes.of(extent) : 0);
      results.emplace_back(each.dtype, shape);
    }
    return results;
  }

  Tensors run_host_step(const Stage& stage, Tensors operands, const Sizes& sizes, const Context& context) const {
    if (stage.op == Stage::Op::loop) return run_loop(stage, std::move(operands), sizes, context);
    if (stage.op == Stage::Op::branch) {
      const Int split = 1 + std::ssize(stage.regions[0].inputs);
      if (integer(operands[0], context) != 0)
        return run_sequence(stage.regions[0], part(operands, 1, split), sizes, context);
      return run_sequence(stage.regions[1], part(operands, split, std::ssize(operands)), sizes, context);
    }
    for (Tensor& operand : operands) operand = on_host(operand, context);
    try {
      return {functions_.at(&stage)(operands)};
    } catch (const InputError& error) {
      fail<InputError>("{}: {}", stage.source, error.what());
    }
  }

  /// `sizes` is a copy: what a region learns does not outlast it.
  Tensors run_sequence(const Sequence& sequence, const Tensors& inputs, Sizes sizes, const Context& context) const {
    std::map<int, Tensor> slots;
    const auto read = [&](const std::vector<int>& list) {
      Tensors tensors;
      for (const int slot : list) tensors.push_back(slots.at(slot));
      return tensors;
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      slots[sequence.inputs[i]] = inputs[i];
      sizes.learn(sequence.ports[i].type.shape, inputs[i]);
    }
    Context on_device = context;
    on_device.outputs_on = device_;
    on_device.allocate = nullptr;
    for (const Stage& stage : sequence.stages) {
      sizes.check(sequence.requirements);
      if (stage.code) {
        Tensors arguments = read(stage.reads);
        for (const Expr& symbol : stage.symbols) arguments.emplace_back(DType::u8, Ints{0, sizes.of(symbol)}, nullptr);
        const Tensors outputs = code_.at(&stage)->run(arguments, {}, on_device);
        for (std::size_t i = 0; i < outputs.size(); ++i) slots[stage.writes[i]] = outputs[i];
      }
      if (stage.op == Stage::Op::none) continue;
      const Tensors results = run_host_step(stage, read(stage.operands), sizes, context);
      for (const auto& [position, slot, type] : stage.results) {
        ensure(position < std::ssize(results) && results[position].shape().size() == type.shape.size(),
               "a host op's result is not of its declared type");
        sizes.learn(type.shape, slots[slot] = results[position]);
      }
      for (const int slot : stage.dead_after) slots.erase(slot);
    }
    return read(sequence.outputs);
  }

  const Sequence& sequence_;
  std::map<const Stage*, std::unique_ptr<Executable>> code_;
  std::map<const Stage*, HostFunction> functions_;
  Transfer transfer_;
  Device device_;
};

}  // namespace

std::unique_ptr<Executable> load_stages(const Sequence& sequence, const LoadStretch& load, const Transfer& transfer,
                                        Device device) {
  return sequence.is_direct ? load(*sequence.stages.front().code)
                            : std::make_unique<Staged>(sequence, load, transfer, device);
}

}  // namespace ferrule::runtime
