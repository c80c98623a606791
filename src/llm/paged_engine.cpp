// Runs the program of decoder.hpp.
#include <algorithm>

#include "llm/step_inputs.hpp"

namespace ferrule::llm {
namespace {

class PagedEngine : public Engine {
 public:
  using Engine::Engine;

  Admission admit(Sequence& sequence, std::span<Sequence* const> others) override {
    return cache_.admit(sequence, others);
  }
  bool is_current(const Sequence& sequence) const override {
    return sequence.lease.is_long == cache_.is_long(sequence);
  }
  void advance(Sequence& sequence, Int count) override { cache_.advance(sequence, count); }
  void release(Sequence& sequence) override { cache_.release(sequence); }
  void clear() override { cache_.clear(); }
  Usage usage() const override { return cache_.usage(); }

  bool reserve(Work& work) override {
    const Sequence& sequence = *work.sequence;
    const bool is_in_rows = goes_in_rows(description, sequence);
    if (sequence.is_in_prompt()) work.count = std::min(work.count, sequence.prompt_size - sequence.computed);
    // Recurrent layers take one row or one segment of each sequence.
    if (description.is_recurrent)
      work.count = std::min(work.count, is_in_rows ? 1 : page_size - sequence.computed % page_size);
    const std::set<Int>& snapshots = sequence.lease.snapshots;
    if (const auto next = snapshots.upper_bound(sequence.computed); description.is_recurrent && next != snapshots.end())
      work.count = std::min(work.count, *next - sequence.computed);
    return cache_.reserve(work);
  }

  void run(std::span<Work> step) override {
    if (const std::vector<Tensor> copies = copies_for(description, cache_, step); !copies.empty()) model.run(copies);
    const StepInputs inputs = inputs_for(description, cache_, step);
    const std::vector<Tensor> outputs = model.run(inputs.tensors);
    logits_ = outputs[2];
    for (Int row = 0; Work * work : inputs.wanted) {
      Choice& choice =
          work->choices.emplace_back(Choice{outputs[0].values<Int>()[row], outputs[1].values<float>()[row]});
      if (row < logits_.shape().front())
        choice.logits = logits_.values<float>().subspan(row * description.vocabulary, description.vocabulary);
      if (row < outputs[3].size()) work->drafts.push_back(outputs[3].values<Int>()[row]);
      ++row;
    }
  }

 private:
  PageCache cache_{description};
  Tensor logits_;
};

}  // namespace

std::unique_ptr<Engine> make_paged_engine(Model model, Description description) {
  return std::make_unique<PagedEngine>(std::move(model), std::move(description));
}

}  // namespace ferrule::llm
