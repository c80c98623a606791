#include "train/updater.hpp"

#include <algorithm>
#include <cmath>

#include "ops/training.hpp"
#include "train/learner.hpp"

namespace ferrule::train {
namespace {

using Kind = Optimizer::Kind;

struct Field {
  const char* name;
  std::optional<Schedule> Hyperparameters::* member;
  double usual;
  double limit;  ///< Values lie in [0, limit).
  bool serves_sgd;
  bool serves_others;
};
constexpr double endless = INFINITY;
constexpr std::array fields{Field{"lr", &Hyperparameters::lr, 1e-3, endless, true, true},
                            Field{"weight_decay", &Hyperparameters::weight_decay, 0, endless, true, true},
                            Field{"momentum", &Hyperparameters::momentum, 0, endless, true, false},
                            Field{"dampening", &Hyperparameters::dampening, 0, endless, true, false},
                            Field{"beta1", &Hyperparameters::beta1, 0.9, 1, false, true},
                            Field{"beta2", &Hyperparameters::beta2, 0.999, 1, false, true},
                            Field{"eps", &Hyperparameters::eps, 1e-8, endless, false, true}};

Hyperparameters completed(Hyperparameters own, const Optimizer& optimizer) {
  for (const Field& field : fields) {
    const bool decays = optimizer.kind == Kind::adamw && field.member == &Hyperparameters::weight_decay;
    if (!(own.*field.member))
      own.*field.member = (optimizer.hyperparameters.*field.member).value_or(decays ? 0.01 : field.usual);
  }
  return own;
}

bool decouples_decay(const Optimizer& optimizer) {
  return optimizer.kind == Kind::adamw || optimizer.decoupled_weight_decay;
}

// Every optimizer here is one formula, whose coefficients the host works out for each step:
//
//   g = scale * gradient + decay * weight
//   first = keep_first * first + take_first * g            second = keep_second * second + take_second * g * g
//   weight = shrink * weight - (along_first * first + along_g * g) / (root_scale * sqrt(second) + offset)
enum Coefficient : std::uint8_t {
  decay,
  shrink,
  keep_first,
  take_first,
  keep_second,
  take_second,
  along_first,
  along_g,
  root_scale,
  offset,
  coefficients
};

std::array<double, coefficients> coefficients_at(Int step, const Hyperparameters& all, const Optimizer& optimizer) {
  std::array<double, fields.size()> values{};
  for (std::size_t i = 0; const Field& field : fields) {
    const double value = values[i++] = (all.*field.member)->at(step);
    if (!(value >= 0 && value < field.limit))
      fail<OptionError>("the schedule for {} gives {} at step {}, which is not in [0, {})", field.name, value, step,
                        field.limit);
  }
  const auto [lr, weight_decay, momentum, dampening, beta1, beta2, eps] = values;
  const bool is_decoupled = decouples_decay(optimizer);
  std::array<double, coefficients> c{};
  c[decay] = is_decoupled ? 0 : weight_decay;
  c[shrink] = is_decoupled ? 1 - lr * weight_decay : 1;
  if (optimizer.kind == Kind::sgd) {
    c[keep_first] = momentum;
    c[take_first] = step == 0 || momentum == 0 ? 1 : 1 - dampening;
    c[along_first] = optimizer.nesterov ? lr * momentum : lr;
    c[along_g] = lr;
    return c;
  }
  const auto taken = static_cast<double>(step + 1);
  const double second_bias = 1 - std::pow(beta2, taken);
  c[keep_first] = beta1;
  c[take_first] = 1 - beta1;
  c[keep_second] = beta2;
  c[take_second] = 1 - beta2;
  c[along_first] = lr / (1 - std::pow(beta1, taken));
  c[root_scale] = 1 / std::sqrt(second_bias);
  c[offset] = eps;
  if (optimizer.kind != Kind::radam) return c;
  // RAdam leaves the second moment out until it has averaged enough steps to be trusted.
  const double longest = 2 / (1 - beta2) - 1;
  const double length = longest - 2 * taken * (1 - second_bias) / second_bias;
  const bool is_trusted = length > 5;
  if (is_trusted)
    c[along_first] *=
        std::sqrt(second_bias * (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length));
  c[root_scale] = is_trusted ? 1 : 0;
  c[offset] = is_trusted ? eps : 1;
  return c;
}

}  // namespace

std::string_view name_of(Kind kind) {
  return std::array{"SGD", "Adam", "AdamW", "RAdam"}.at(static_cast<std::size_t>(kind));
}

void check(const Optimizer& optimizer) {
  const bool is_sgd = optimizer.kind == Kind::sgd;
  const auto refuse_if = [&](bool is_foreign, const char* name) {
    if (is_foreign) fail<OptionError>("{} has no {}", name_of(optimizer.kind), name);
  };
  refuse_if(optimizer.nesterov && !is_sgd, "nesterov");
  refuse_if(optimizer.amsgrad && (is_sgd || optimizer.kind == Kind::radam), "amsgrad");
  refuse_if(optimizer.decoupled_weight_decay && is_sgd, "decoupled_weight_decay");
  for (const ParamGroup& group : ir::joined(optimizer.groups, {{{}, optimizer.hyperparameters}})) {
    for (const Field& field : fields) {
      const std::optional<Schedule>& given = group.hyperparameters.*field.member;
      refuse_if(given && !(is_sgd ? field.serves_sgd : field.serves_others), field.name);
      if (given && given->constant && !(*given->constant >= 0 && *given->constant < field.limit))
        fail<OptionError>("{} must be in [0, {}), not {}", field.name, field.limit, *given->constant);
    }
  }
  const Hyperparameters all = completed({}, optimizer);
  if (optimizer.nesterov && (all.momentum->constant == 0 || all.dampening->constant != 0))
    fail<OptionError>("nesterov needs momentum and no dampening");
}

Updater::Updater(const TrainerOptions& options, const std::vector<ir::Port>& params, Store& store)
    : options_(options), store_(store) {
  const Optimizer& optimizer = options.optimizer;
  const std::vector<ParamGroup> wanted = ir::joined(optimizer.groups, {{{"*"}}});
  std::map<std::pair<Int, DType>, std::vector<ir::Port>> members;
  for (const ir::Port& param : params) {
    const auto group =
        std::ranges::find_if(wanted, [&](const ParamGroup& each) { return matches_any(each.params, param.name); });
    members[{group - wanted.begin(), param.type.dtype}].push_back(param);
  }
  for (const auto& [key, ports] : members) {
    Group& group = groups_.emplace_back(Group{completed(wanted[key.first].hyperparameters, optimizer)});
    Names kinds{"weights", "gradient"};
    if (optimizer.kind != Kind::sgd || group.hyperparameters.momentum->constant != 0)
      kinds.emplace_back("first_moment");
    if (optimizer.kind != Kind::sgd) kinds.emplace_back("second_moment");
    if (optimizer.amsgrad) kinds.emplace_back("largest_second_moment");
    if (key.second == DType::f64) widest_ = DType::f64;
    for (const std::string& kind : kinds) group.slabs[kind] = store.add_slab(kind, ports);
  }
}

void Updater::average(const std::vector<Tensor>& slabs, int processes) {
  averaged_ = slabs;
  processes_ = processes;
}

std::vector<Tensor> Updater::slabs_of(const std::string& kind) const {
  std::vector<Tensor> slabs;
  for (const Group& group : groups_) slabs.push_back(group.slabs.at(kind));
  return slabs;
}

void Updater::update(Draft& draft, const Group& group, ir::Value gradient,
                     const std::function<ir::Value(int)>& c) const {
  ir::Builder& b = draft.b;
  const auto state = [&](const std::string& kind) {
    return draft.updated(fmt::format("{} {}", kind, &group - groups_.data()), group.slabs.at(kind));
  };
  const auto moment = [&](const std::string& kind, int keep, int take, ir::Value term) {
    const ir::Value old = state(kind);
    const ir::Value mixed = add(b, mul(b, old, c(keep)), mul(b, term, c(take)));
    // The moments of rare rows would decay to subnormal numbers, which are slow, and stay there.
    const ir::Value next = where(b, less(b, map(b, Scalar::abs, {mixed}), 0x1p-120), 0, mixed);
    b.set_next(old, next);
    return next;
  };
  const ir::Value weight = state("weights");
  const bool adds_decay = !decouples_decay(options_.optimizer) && group.hyperparameters.weight_decay->constant != 0;
  // Each kernel works this out for itself. Stored, it would be as large as the model.
  ir::Value g = recomputed(b, gradient);
  if (adds_decay) g = recomputed(b, add(b, g, recomputed(b, mul(b, weight, c(decay)))));
  ir::Value change = mul(b, g, c(along_g));
  if (group.slabs.contains("first_moment")) {
    const ir::Value along = mul(b, moment("first_moment", keep_first, take_first, g), c(along_first));
    change = options_.optimizer.nesterov ? add(b, along, change) : along;
  }
  if (group.slabs.contains("second_moment")) {
    ir::Value second = moment("second_moment", keep_second, take_second, mul(b, g, g));
    if (options_.optimizer.amsgrad) {
      const ir::Value largest = state("largest_second_moment");
      b.set_next(largest, second = maximum(b, largest, second));
    }
    change = div(b, change, add(b, mul(b, sqrt(b, second), c(root_scale)), c(offset)));
  }
  b.set_next(weight, sub(b, mul(b, weight, c(shrink)), change));
}

void Updater::compile() {
  Draft draft("optimizer");
  ir::Builder& b = draft.b;
  const ir::Value table = draft.given("coefficients", {widest_, {std::ssize(groups_) * coefficients + 1}});
  const auto entry = [&](Int position) { return squeeze(b, slice(b, table, 0, position, 1), 0); };
  ir::Values gradients;
  for (const Tensor& slab : slabs_of("gradient"))
    gradients.push_back(draft.read(fmt::format("gradient {}", gradients.size()), slab));

  ir::Value scale = entry(std::ssize(groups_) * coefficients);
  if (options_.clip_norm) {
    b.set_source("clip");
    ir::Value squares = scalar(b, 0, widest_);
    for (const ir::Value gradient : gradients) {
      const ir::Value mean = mul(b, cast(b, gradient, widest_), scale);
      squares = add(b, squares, reduce(b, Scalar::add, mul(b, mean, mean), {0}));
    }
    const ir::Value norm = sqrt(b, squares);
    b.declare_output("gradient_norm", norm);
    scale = contiguous(b, mul(b, scale, minimum(b, div(b, *options_.clip_norm, add(b, norm, 1e-6)), 1)));
  }
  b.set_source("update");
  for (Int i = 0; const Group& group : groups_) {
    const DType dtype = gradients[i]->dtype();
    update(draft, group, mul(b, gradients[i], cast(b, scale, dtype)),
           [&](int which) { return cast(b, entry(i * coefficients + which), dtype); });
    ++i;
  }
  for (const Tensor& slab : averaged_) {
    const ir::Value sum = draft.updated(fmt::format("{} statistics", ferrule::name_of(slab.dtype())), slab);
    b.set_next(sum, div(b, sum, processes_));
  }
  program.emplace(draft, in_full_precision(options_.compile_options), store_);
}

Updater::Outcome Updater::run(Int step, double count, double loss_scale) {
  if (!program) compile();
  std::vector<double> values;
  for (const Group& group : groups_)
    std::ranges::copy(coefficients_at(step, group.hyperparameters, options_.optimizer), std::back_inserter(values));
  values.push_back((options_.optimizer.maximize ? -1 : 1) / std::max(count, 1.0) / loss_scale);
  const double lr = completed({}, options_.optimizer).lr->at(step);
  const Tensor table(widest_, {std::ssize(values)});
  for (Int i = 0; i < table.size(); ++i) store_element(widest_, table.data(), i, {.real = values[i]});

  const std::vector<Tensor> outputs = program->run({table});
  if (outputs.empty()) return {lr};
  return {lr, element(on_host(outputs.front()), 0).real};
}

}  // namespace ferrule::train
