// A compiled model as a custom call of XLA, which then owns the arrays and the stream. `ferrule/_jax_call.py` uses it.
#include <cfenv>
#include <map>
#include <mutex>
#include <vector>

#include "bindings.hpp"
#include "ferrule/error.hpp"
#include "xla_ffi.hpp"

namespace ferrule::python {
namespace {

/// A model whose sizes are all fixed.
class FixedModel {
 public:
  explicit FixedModel(Model model)
      : model_(std::move(model)),
        inputs_(types_of(model_.manifest().inputs)),
        outputs_(types_of(model_.manifest().outputs)) {}

  void run(const xla::CallFrame& frame, Device device, void* stream) const {
    model_.run_into(placed(inputs_, frame.arguments, device), placed(outputs_, frame.results, device), {stream});
  }

 private:
  static std::vector<Tensor> types_of(const std::vector<TensorInfo>& infos) {
    std::vector<Tensor> types;
    for (const TensorInfo& info : infos) {
      std::vector<std::int64_t> shape;
      for (const Dim& dim : info.shape) shape.push_back(dim.size().value());
      types.emplace_back(info.dtype, std::move(shape), nullptr);
    }
    return types;
  }

  /// The types are the model's own: a complex array is its floats, and lies the same.
  static std::vector<Tensor> placed(const std::vector<Tensor>& types, const xla::Buffers& given, Device device) {
    if (given.count != std::ssize(types)) throw InputError("the call is not the one that the model was compiled for");
    std::vector<Tensor> tensors;
    tensors.reserve(types.size());
    for (const Tensor& type : types)
      tensors.emplace_back(type.dtype(), type.shape(), given.buffers[tensors.size()]->data, nullptr, device);
    return tensors;
  }

  Model model_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
};

/// While it lives, XLA can compile calls that name its number. Each executable then shares the model.
class Callee {
 public:
  explicit Callee(Model model) {
    const std::scoped_lock lock(mutex_);
    models().emplace(number = ++count_, FixedModel(std::move(model)));
  }
  ~Callee() {
    const std::scoped_lock lock(mutex_);
    models().erase(number);
  }
  Callee(const Callee&) = delete;
  Callee& operator=(const Callee&) = delete;

  static FixedModel numbered(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    if (!models().contains(number))
      throw InputError("the program calls a function of ferrule.jax.jit that is gone, or is in another process");
    return models().at(number);
  }

  std::int64_t number;

 private:
  // Never destroyed, since the CUDA driver may shut down first.
  static std::map<std::int64_t, FixedModel>& models() {
    static auto& all = *new std::map<std::int64_t, FixedModel>;
    return all;
  }

  static inline std::mutex mutex_;
  static inline std::int64_t count_ = 0;
};

/// XLA's threads flush subnormal numbers and ours do not, so a result would depend on which thread computed it.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&saved_); }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;

 private:
  std::fenv_t saved_{};
};

/// Each platform of XLA has its own registry of types.
template <Device::Kind kind>
class Handler {
 public:
  static nb::tuple capsules() {
    static xla::TypeInfo info{.destroy = [](void* state) { delete static_cast<FixedModel*>(state); }};
    return nb::make_tuple(nb::capsule(reinterpret_cast<void*>(&handle)), nb::capsule(&state_type_), nb::capsule(&info));
  }

 private:
  static xla::Error* handle(xla::CallFrame* frame) noexcept {
    if (const xla::Extension* query = frame->header.extension; query && query->type == xla::Extension::metadata_type) {
      query->metadata->version = {.major = xla::major_version, .minor = xla::minor_version};
      query->metadata->traits = 0;
      query->metadata->state_type = state_type_;
      return nullptr;
    }
    try {
      return frame->stage == xla::Stage::instantiate ? instantiate(*frame) : execute(*frame);
    } catch (const std::exception& error) {
      const bool is_input = dynamic_cast<const InputError*>(&error) != nullptr;
      xla::ErrorArguments arguments{.message = error.what(),
                                    .code = is_input ? xla::ErrorCode::invalid_argument : xla::ErrorCode::internal};
      return frame->api->create_error(&arguments);
    }
  }

  static xla::StateArguments state_of(const xla::CallFrame& frame, FixedModel* model = nullptr) {
    return {.context = frame.context, .stage = xla::Stage::instantiate, .type = &state_type_, .state = model};
  }

  static xla::Error* instantiate(const xla::CallFrame& frame) {
    const auto& number = *static_cast<const xla::Scalar*>(frame.attributes.values[0]);
    auto state = state_of(frame, new FixedModel(Callee::numbered(*static_cast<const std::int64_t*>(number.value))));
    return frame.api->set_state(&state);
  }

  static xla::Error* execute(const xla::CallFrame& frame) {
    auto state = state_of(frame);
    xla::Question<void*> stream{.context = frame.context};
    xla::Question<std::int32_t> device{.context = frame.context};
    if (xla::Error* error = frame.api->get_state(&state)) return error;
    if (kind == Device::Kind::cuda) {
      if (xla::Error* error = frame.api->get_stream(&stream)) return error;
      if (xla::Error* error = frame.api->get_device(&device)) return error;
    }
    const DefaultRounding rounding;
    static_cast<const FixedModel*>(state.state)->run(frame, {kind, device.answer}, stream.answer);
    return nullptr;
  }

  static inline xla::TypeId state_type_ = 0;
};

}  // namespace

void bind_xla_call(nb::module_& module) {
  nb::class_<Callee>(module, "XlaCallee").def(nb::init<Model>()).def_ro("number", &Callee::number);
  module.def("xla_handlers", [] {
    nb::dict handlers;
    handlers["cpu"] = Handler<Device::Kind::cpu>::capsules();
    handlers["CUDA"] = Handler<Device::Kind::cuda>::capsules();
    return handlers;
  });
}

}  // namespace ferrule::python
