#include "train/training.hpp"

#include <cmath>

#include "transforms/tape.hpp"

namespace ferrule::train {

using Occasion = detail::Job::Occasion;

Training::Training(const ferrule::detail::LoadedSource& source, const TrainerOptions& options, const Names& weights,
                   detail::Job* job)
    : options(options),
      measures(options),
      learner(source, options, weights),
      store(options.compile_options.device()),
      updater(options, learner.trained, store),
      inputs_(ferrule::detail::infos_of(learner.inputs)),
      statistics_(learner.add_params_to(store)),
      identity_{learner.fingerprint(), std::string(name_of(options.optimizer.kind))},
      scales_loss_(learner.uses_f16()),
      job_(job) {
  // Taken out again, since no checkpoint holds it.
  store.add_slab("totals", std::array{ir::Port{"", {DType::f64, {2 * (1 + std::ssize(measures.metrics))}}}});
  totals_ = store.parts.extract("totals/").mapped();
  for (const ParamGroup& group : options.optimizer.groups)
    check_patterns("a group", group.params, learner.weight_names);
  if (job_) start_together();
}

Training::Batch Training::batch_of(const Feeds& feeds, const std::optional<Tensor>& target) const {
  Batch batch{ferrule::detail::in_order(feeds, inputs_)};
  const ir::Sizes sizes(learner.inputs, batch.tensors, {});
  if (!target) return batch;
  batch.tensors.push_back(*target);
  batch.target = target_type(*target, learner.output_type().shape, sizes);
  return batch;
}

std::vector<Tensor> Training::gradient_inputs(const Batch& batch, double loss_scale) const {
  // The words that dropout draws from, and whether the gradients start afresh.
  const Tensor words(DType::u32, {3});
  std::ranges::copy(Ints{position.micro_batches, job_ ? job_->rank : 0, position.pending == 0},
                    words.values<std::uint32_t>().begin());
  // The loss scale, and what brings the pending gradients to it.
  const Tensor scales(DType::f32, {2});
  std::ranges::copy(std::array{loss_scale, loss_scale / position.pending_scale}, scales.values<float>().begin());
  return ir::joined(batch.tensors, {words, scales});
}

const Program& Training::gradient_program(const Batch& batch) {
  return program("gradient", batch.key(), options.compile_options, [&](Draft& draft) {
    ir::Builder& b = draft.b;
    const auto [given, target] = declare(draft, batch);
    const ir::Value words = draft.given("(step)", {DType::u32, {3}});
    const ir::Value scales = draft.given("(loss scale)", {DType::f32, {2}});
    const auto entry = [&](ir::Value list, Int place) { return squeeze(b, slice(b, list, 0, place, 1), 0); };
    const auto [output, weights] = learner.forward(draft, store, given, slice(b, words, 0, 0, 2));
    const ir::Value sum = declare_loss(draft, output, target);
    const ir::Value seed = scales_loss_ ? cast(b, entry(scales, 0), sum->dtype()) : scalar(b, 1, sum->dtype());
    const ir::Values gradients = transforms::pull_back(b, {sum}, {seed}, weights);
    const ir::Value is_first = equal(b, entry(words, 2), 1);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const std::string& name = learner.trained[i].name;
      ir::Value gradient = gradients[i] ? gradients[i] : transforms::zeros_like(b, weights[i]);
      b.set_source(gradient->source);
      const ir::Value old = draft.updated("(gradient) " + name, store.at("gradient", name));
      if (options.accumulate > 1) {
        // A select, since a product with 0 would keep a NaN.
        gradient = add(b, where(b, is_first, 0, mul(b, old, cast(b, entry(scales, 1), old->dtype()))), gradient);
      }
      b.set_next(old, gradient);
    }
  });
}

/// The sum of the gradients' squares. If that is finite, so are their norm and the optimizer's second moments.
const Program& Training::check_program() {
  if (check_) return *check_;
  Draft draft("check");
  ir::Builder& b = draft.b;
  ir::Value squares = scalar(b, 0, DType::f64);
  for (int number = 0; const Tensor& slab : updater.slabs_of("gradient")) {
    const ir::Value gradient = draft.read(fmt::format("gradient {}", number++), slab);
    squares = add(b, squares, cast(b, reduce(b, Scalar::add, mul(b, gradient, gradient), {0}), DType::f64));
  }
  b.declare_output("squares", squares);
  return check_.emplace(draft, in_full_precision(options.compile_options), store);
}

Training::Tally Training::run_gradient(const Batch& batch, double loss_scale, void* stream) {
  const auto undo = [&] {
    before_micro_batch_.restore(stream);
    forget_pending();
  };
  std::vector<Tensor> outputs = gradient_program(batch).run(gradient_inputs(batch, loss_scale), stream, undo);
  outputs.push_back(check_program().run({}, stream).front());
  std::vector<double> sums;
  for (const Tensor& output : outputs) sums.push_back(to_double(element(on_host(output, stream), 0), output.dtype()));
  if (job_) sums = job_->meet(Occasion::step, sums);
  return {sums[0], sums[1], sums[2]};
}

/// A failure drops the pending gradients, so they matter only where a micro-batch may be run again.
std::vector<Tensor> Training::changed_by_micro_batch() const {
  std::vector<Tensor> tensors = statistics_;
  for (const auto& [key, tensor] : store.parts) {
    if (key.starts_with("state/")) tensors.push_back(tensor);
  }
  return scales_loss_ && position.pending > 0 ? ir::joined(tensors, updater.slabs_of("gradient")) : tensors;
}

double Training::step(const Batch& batch, void* stream) {
  before_micro_batch_.take(store, changed_by_micro_batch(), stream);
  for (LossScale scale = position.loss_scale;;) {
    const double factor = scales_loss_ ? scale.value : 1;
    const auto [loss_sum, terms, gradient_squares] = run_gradient(batch, factor, stream);
    const double loss = loss_sum / std::max(terms, 1.0);
    if (std::isfinite(loss) && std::isfinite(gradient_squares)) {
      if (scales_loss_) scale.note_success();
      position.loss_scale = scale;
      position.pending_scale = factor;
      position.pending_terms += terms;
      ++position.micro_batches;
      if (++position.pending >= options.accumulate) finish_step();
      return loss;
    }
    before_micro_batch_.restore(stream);
    if (std::isfinite(loss) && scales_loss_ && scale.lower()) continue;
    forget_pending();
    if (!std::isfinite(loss)) {
      fail<TrainingError>("the loss is {} in step {}. Lower the learning rate, clip, or check the batch", loss,
                          position.steps + 1);
    }
    fail<TrainingError>(
        "the gradient's norm is {} in step {}, though the loss is {}. Look for a root, a logarithm or a power at 0",
        std::abs(gradient_squares), position.steps + 1, loss);
  }
}

void Training::forget_pending() {
  position.pending = 0;
  position.pending_terms = 0;
}

void Training::finish_step() {
  if (position.pending == 0) return;
  const double terms = position.pending_terms;
  forget_pending();
  if (job_) {
    job_->meet(Occasion::update);
    for (const Tensor& slab : ir::joined(updater.slabs_of("gradient"), statistics_)) job_->sum(slab);
  }
  last_update = updater.run(position.steps, terms, position.pending_scale);
  ++position.steps;
}

void Training::evaluate(const Batch& batch, void* stream) {
  std::vector<Tensor> results = program("evaluation", batch.key(), options.compile_options, [&](Draft& draft) {
                                  const auto [given, target] = declare(draft, batch);
                                  const ir::Value output = learner.forward(draft, store, given, nullptr).output;
                                  declare_loss(draft, output, target);
                                  if (!measures.metrics.empty()) draft.b.declare_output("output", output);
                                }).run(batch.tensors, stream);
  if (batch.target && !measures.metrics.empty()) results.push_back(batch.tensors.back());
  metric_program(results).run(results, stream);
  // The target is the caller's, and the next call may come on another stream.
  on_host(totals_, stream);
}

std::map<std::string, double> Training::finish_evaluation() {
  const Tensor local = on_host(totals_);
  std::vector<double> sums(local.values<double>().begin(), local.values<double>().end());
  Store::zero(totals_);
  if (job_) sums = job_->meet(Occasion::evaluation, sums);
  if (sums[1] == 0) return {};
  std::map<std::string, double> means{{"loss", sums[0] / sums[1]}};
  for (std::size_t i = 2; const auto& [name, metric] : measures.metrics) {
    means[name] = sums[i] / sums[i + 1];
    i += 2;
  }
  return means;
}

void Training::save(const std::filesystem::path& path, const std::string& notes) {
  position.notes = notes;
  if (!job_) return write_checkpoint(path, store, identity_, position);
  if (position.pending > 0) fail<TrainingError>("a job can save only between optimizer steps. Call finish_step first");
  if (job_->rank == 0) write_checkpoint(path, store, identity_, position);
  job_->meet(Occasion::save);
}

void Training::resume(const std::filesystem::path& path) { position = read_checkpoint(path, store, identity_); }

std::vector<KernelProfile> Training::profile(const Batch& batch) {
  return gradient_program(batch).profile(gradient_inputs(batch, 1));
}

/// Every process starts from the weights of the first.
void Training::start_together() {
  const auto mark = static_cast<double>(std::stoul(identity_.fingerprint.substr(0, 8), nullptr, 16));
  if (options.job->any(job_->meet(Occasion::start, {mark}).front() != mark * job_->size))
    fail<TrainingError>("the processes of the job have different models or frozen weights");
  for (const Tensor& slab : ir::joined(updater.slabs_of("weights"), statistics_)) {
    const Tensor local = on_host(slab);
    job_->broadcast(local);
    copy_elements(local, slab);
  }
  updater.average(statistics_, job_->size);
}

const Program& Training::program(const std::string& name, const std::string& key, const CompileOptions& how,
                                 const std::function<void(Draft&)>& build) {
  if (const auto found = programs.find({name, key}); found != programs.end()) return found->second;
  Draft draft(name);
  build(draft);
  return programs.try_emplace({name, key}, draft, how, store).first->second;
}

std::pair<ir::Values, ir::Value> Training::declare(Draft& draft, const Batch& batch) const {
  ir::Values given;
  for (const ir::Port& port : learner.inputs) given.push_back(draft.given(port.name, port.type));
  return {given, batch.target ? draft.given("(target)", *batch.target) : nullptr};
}

ir::Value Training::declare_loss(Draft& draft, ir::Value output, ir::Value target) const {
  draft.b.set_source("loss");
  const auto [sum, count] = measures.loss(draft, output, target);
  draft.b.declare_output("sum", sum);
  draft.b.declare_output("count", count);
  return sum;
}

/// Takes the evaluation's outputs, then the target.
const Program& Training::metric_program(const std::vector<Tensor>& results) {
  std::vector<ir::Port> ports{{"sum", {results[0].dtype()}}, {"count", {DType::i64}}};
  if (results.size() > 2) {
    ir::Type type = learner.output_type();
    for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
      if (!type.shape[axis].constant()) type.shape[axis] = sym::symbol(fmt::format("output_{}", axis));
    }
    ports.push_back({"output", type});
  }
  if (results.size() > 3)
    ports.push_back(
        {"(target)", target_type(results[3], ports[2].type.shape, {ports, std::span(results).first(3), {}})});
  return program("metric", to_string(ports.back().type), in_full_precision(options.compile_options), [&](Draft& draft) {
    ir::Builder& b = draft.b;
    ir::Values given;
    for (const ir::Port& port : ports) given.push_back(draft.given(port.name, port.type));
    ir::Values terms{given[0], given[1]};
    for (const auto& [name, metric] : measures.metrics) {
      b.set_source(name);
      const auto [sum, count] = metric(draft, given[2], given.size() > 3 ? given[3] : nullptr);
      terms.insert(terms.end(), {sum, count});
    }
    for (ir::Value& term : terms) term = reshape(b, cast(b, term, DType::f64), {1});
    const ir::Value old = draft.updated("totals", totals_);
    b.set_next(old, add(b, old, concat(b, terms, 0)));
  });
}

}  // namespace ferrule::train
