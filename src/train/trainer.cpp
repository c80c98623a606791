// Builds the gradient, evaluation and metric programs, and runs them and the optimizer in turn.
#include <cmath>
#include <mutex>

#include "api/compiled_model.hpp"
#include "base/spelling.hpp"
#include "compiler/pipeline.hpp"
#include "train/checkpoint.hpp"
#include "train/job.hpp"
#include "train/learner.hpp"
#include "train/measures.hpp"
#include "train/onnx_files.hpp"
#include "train/updater.hpp"
#include "transforms/tape.hpp"

namespace ferrule::train {
namespace {

const TrainerOptions& checked(const TrainerOptions& options) {
  const CompileOptions& compile = options.compile_options;
  if (compile.donated_args() != Names{"auto"})
    fail<OptionError>("a trainer updates its weights in place by itself, so option 'donated_args' must be auto");
  for (const std::string& target : compiler::targets_of(compile))
    compiler::Compiler(CompileOptions(compile).target(target)).report();
  if (options.accumulate < 1) fail<OptionError>("`accumulate` must be at least 1, not {}", options.accumulate);
  if (options.clip_norm && !(*options.clip_norm > 0))
    fail<OptionError>("`clip_norm` must be positive, not {}", *options.clip_norm);
  check(options.optimizer);
  return options;
}

}  // namespace

class detail::Trainer {
 public:
  using Occasion = Job::Occasion;

  Trainer(const Source& source, const TrainerOptions& given)
      : options(checked(given)),
        measures(options),
        learner(source, options),
        inputs(ferrule::detail::infos_of(learner.inputs)),
        store(options.compile_options.device()),
        updater(options, learner.trained, store),
        statistics(learner.furnish(store)),
        identity{learner.fingerprint(), std::string(name_of(options.optimizer.kind))},
        job(options.job ? options.job->job_ : nullptr) {
    // Taken out again, since no checkpoint holds it.
    store.add_slab("totals", std::array{ir::Port{"", {DType::f64, {2 * (1 + std::ssize(measures.metrics))}}}});
    totals = store.parts.extract("totals/").mapped();
    for (const ParamGroup& group : options.optimizer.groups)
      check_patterns("a group", group.params, learner.weight_names);
    if (job) start_together();
  }

  /// The inputs of the gradient or the evaluation program, and the type under which it takes the target.
  struct Batch {
    std::vector<Tensor> tensors;
    std::optional<ir::Type> target;

    std::string key() const { return target ? to_string(*target) : ""; }
  };

  Batch batch_of(const Feeds& feeds, const std::optional<Tensor>& target) const {
    Batch batch{ferrule::detail::in_order(feeds, inputs)};
    const ir::Sizes sizes(learner.inputs, batch.tensors, {});
    if (!target) return batch;
    batch.tensors.push_back(*target);
    batch.target = target_type(*target, learner.output_type().shape, sizes);
    return batch;
  }

  /// The words that dropout draws from, and whether the gradients start afresh.
  Tensor step_words() const {
    Tensor words(DType::u32, {3});
    std::ranges::copy(Ints{position.micro_batches, job ? job->rank : 0, position.pending == 0},
                      words.values<std::uint32_t>().begin());
    return words;
  }

  const Program& gradient_program(const Batch& batch) {
    return program("gradient", batch.key(), options.compile_options, [&](Draft& draft) {
      ir::Builder& b = draft.b;
      const auto [given, target] = declare(draft, batch);
      const ir::Value words = draft.given("(step)", {DType::u32, {3}});
      const auto [output, weights] = learner.forward(draft, store, given, slice(b, words, 0, 0, 2));
      const ir::Value sum = declare_loss(draft, output, target);
      const ir::Values gradients = transforms::pull_back(b, {sum}, {scalar(b, 1, sum->dtype())}, weights);
      const ir::Value is_first = equal(b, squeeze(b, slice(b, words, 0, 2, 1), 0), 1);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        const std::string& name = learner.trained[i].name;
        const ir::Value gradient = gradients[i] ? gradients[i] : transforms::zeros_like(b, weights[i]);
        b.set_source(gradient->source);
        const ir::Value old = draft.updated("(gradient) " + name, store.at("gradient", name));
        // A select, since a product with 0 would keep a NaN.
        b.set_next(old, options.accumulate == 1 ? gradient : add(b, where(b, is_first, 0, old), gradient));
      }
    });
  }

  double step(const Batch& batch, void* stream) {
    const auto outputs = gradient_program(batch).run(ir::joined(batch.tensors, {step_words()}), stream);
    std::vector<double> tally;
    for (const Tensor& output : outputs)
      tally.push_back(to_double(element(store.on_host(output, stream), 0), output.dtype()));
    if (job) tally = job->meet(Occasion::step, tally);
    const double loss = tally[0] / std::max(tally[1], 1.0);
    if (!std::isfinite(loss)) {
      forget_pending();
      fail<TrainingError>("the loss is {} in step {}. Lower the learning rate, clip, or check the batch", loss,
                          position.steps + 1);
    }
    ++position.micro_batches;
    position.pending_terms += tally[1];
    if (++position.pending >= options.accumulate) finish_step();
    return loss;
  }

  void forget_pending() {
    position.pending = 0;
    position.pending_terms = 0;
  }

  void finish_step() {
    if (position.pending == 0) return;
    const double terms = position.pending_terms;
    forget_pending();
    if (job) {
      job->meet(Occasion::update);
      for (const Tensor& slab : ir::joined(updater.slabs_of("gradient"), statistics)) job->sum(slab);
    }
    last_update = updater.run(position.steps, terms);
    ++position.steps;
  }

  void evaluate(const Batch& batch, void* stream) {
    std::vector<Tensor> results = program("evaluation", batch.key(), options.compile_options, [&](Draft& draft) {
                                    const auto [given, target] = declare(draft, batch);
                                    const ir::Value output = learner.forward(draft, store, given, nullptr).output;
                                    declare_loss(draft, output, target);
                                    if (!measures.metrics.empty()) draft.b.declare_output("output", output);
                                  }).run(batch.tensors, stream);
    if (batch.target && !measures.metrics.empty()) results.push_back(batch.tensors.back());
    metric_program(results).run(results, stream);
    // The target is the caller's, and the next call may come on another stream.
    store.on_host(totals, stream);
  }

  std::map<std::string, double> finish_evaluation() {
    const Tensor on_host = store.on_host(totals);
    std::vector<double> sums(on_host.values<double>().begin(), on_host.values<double>().end());
    store.zero(totals);
    if (job) sums = job->meet(Occasion::evaluation, sums);
    if (sums[1] == 0) return {};
    std::map<std::string, double> means{{"loss", sums[0] / sums[1]}};
    for (std::size_t i = 2; const auto& [name, metric] : measures.metrics) {
      means[name] = sums[i] / sums[i + 1];
      i += 2;
    }
    return means;
  }

  void save(const std::filesystem::path& path, const std::string& notes) {
    position.notes = notes;
    if (!job) return write_checkpoint(path, store, identity, position);
    if (position.pending > 0)
      fail<TrainingError>("a job can save only between optimizer steps. Call finish_step first");
    if (job->rank == 0) write_checkpoint(path, store, identity, position);
    job->meet(Occasion::save);
  }

  std::mutex mutex;
  const TrainerOptions options;
  const Measures measures;
  const Learner learner;
  const std::vector<TensorInfo> inputs;
  Store store;
  Updater updater;
  const std::vector<Tensor> statistics;
  Tensor totals;  ///< A sum and a count for the loss, and for each metric.
  const Identity identity;
  Job* const job;
  Position position;
  Updater::Outcome last_update;
  std::map<std::pair<std::string, std::string>, Program> programs;

 private:
  /// Every process starts from the weights of the first.
  void start_together() {
    const auto mark = static_cast<double>(std::stoul(identity.fingerprint.substr(0, 8), nullptr, 16));
    if (options.job->any(job->meet(Occasion::start, {mark}).front() != mark * job->size))
      fail<TrainingError>("the processes of the job have different models or frozen weights");
    for (const Tensor& slab : ir::joined(updater.slabs_of("weights"), statistics)) {
      const Tensor on_host = store.on_host(slab);
      job->broadcast(on_host);
      store.copy(on_host, slab);
    }
    updater.average(statistics, job->size);
  }

  const Program& program(const std::string& name, const std::string& key, const CompileOptions& how,
                         const std::function<void(Draft&)>& build) {
    if (const auto found = programs.find({name, key}); found != programs.end()) return found->second;
    Draft draft(name);
    build(draft);
    return programs.try_emplace({name, key}, draft, how, store).first->second;
  }

  std::pair<ir::Values, ir::Value> declare(Draft& draft, const Batch& batch) const {
    ir::Values given;
    for (const auto& [name, type] : learner.inputs) given.push_back(draft.given(name, type));
    return {given, batch.target ? draft.given("(target)", *batch.target) : nullptr};
  }

  ir::Value declare_loss(Draft& draft, ir::Value output, ir::Value target) const {
    draft.b.set_source("loss");
    const auto [sum, count] = measures.loss(draft, output, target);
    draft.b.declare_output("sum", sum);
    draft.b.declare_output("count", count);
    return sum;
  }

  /// Takes the evaluation's outputs, then the target.
  const Program& metric_program(const std::vector<Tensor>& results) {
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
    return program("metric", to_string(ports.back().type), in_full_precision(options.compile_options),
                   [&](Draft& draft) {
                     ir::Builder& b = draft.b;
                     ir::Values given;
                     for (const auto& [name, type] : ports) given.push_back(draft.given(name, type));
                     ir::Values terms{given[0], given[1]};
                     for (const auto& [name, metric] : measures.metrics) {
                       b.set_source(name);
                       const auto [sum, count] = metric(draft, given[2], given.size() > 3 ? given[3] : nullptr);
                       terms.insert(terms.end(), {sum, count});
                     }
                     for (ir::Value& term : terms) term = reshape(b, cast(b, term, DType::f64), {1});
                     const ir::Value old = draft.updated("totals", totals);
                     b.set_next(old, add(b, old, concat(b, terms, 0)));
                   });
  }
};

Trainer::Trainer(const Source& source, const TrainerOptions& options)
    : trainer_(std::make_shared<detail::Trainer>(source, options)) {}

double Trainer::step(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options) const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->step(trainer_->batch_of(feeds, target), options.stream);
}

void Trainer::finish_step() const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->finish_step();
}

void Trainer::evaluate(const Feeds& feeds, const std::optional<Tensor>& target, const RunOptions& options) const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->evaluate(trainer_->batch_of(feeds, target), options.stream);
}

std::map<std::string, double> Trainer::finish_evaluation() const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->finish_evaluation();
}

void Trainer::save(const std::filesystem::path& path, const std::string& notes) const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->save(path, notes);
}

std::string Trainer::resume(const std::filesystem::path& path) const {
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->position = read_checkpoint(path, trainer_->store, trainer_->identity);
  return trainer_->position.notes;
}

void Trainer::export_to(const std::filesystem::path& path, const Storage& storage) const {
  const std::scoped_lock lock(trainer_->mutex);
  const Learner& learner = trainer_->learner;
  if (lower_case(path.extension().string()) != ".onnx") {
    ferrule::detail::CompiledModel(learner.for_inference(trainer_->store), trainer_->options.compile_options)
        .save(path, storage);
  } else if (learner.onnx_file()) {
    write_with_weights(path, *learner.onnx_file(), learner.weights_in(trainer_->store));
  } else {
    write_as_onnx(path, learner.for_inference(trainer_->store, true));
  }
}

std::map<std::string, Tensor> Trainer::params() const {
  const std::scoped_lock lock(trainer_->mutex);
  std::map<std::string, Tensor> copies;
  for (const auto& [name, type] : ir::joined(trainer_->learner.trained, trainer_->learner.statistics))
    copies[name] = copy_of(trainer_->store.on_host(trainer_->store.at("weights", name)));
  return copies;
}

const std::vector<TensorInfo>& Trainer::inputs() const { return trainer_->inputs; }

TrainerStatus Trainer::status() const {
  const std::scoped_lock lock(trainer_->mutex);
  return {trainer_->position.steps, trainer_->position.pending, trainer_->last_update.lr,
          trainer_->last_update.gradient_norm};
}

std::map<std::string, Report> Trainer::reports() const {
  const std::scoped_lock lock(trainer_->mutex);
  std::map<std::string, Report> reports;
  for (const auto& [key, program] : trainer_->programs) reports[key.first] = program.report();
  if (trainer_->updater.program) reports["optimizer"] = trainer_->updater.program->report();
  return reports;
}

std::vector<KernelProfile> Trainer::profile(const Feeds& feeds, const std::optional<Tensor>& target) const {
  const std::scoped_lock lock(trainer_->mutex);
  const auto batch = trainer_->batch_of(feeds, target);
  return trainer_->gradient_program(batch).profile(ir::joined(batch.tensors, {trainer_->step_words()}));
}

}  // namespace ferrule::train
