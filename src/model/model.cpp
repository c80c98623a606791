#include "artifact/storage.hpp"
#include "model/compiled_model.hpp"

namespace ferrule {

Session::Session(std::shared_ptr<const detail::CompiledModel> model)
    : model_(std::move(model)), state_(std::make_shared<detail::SessionState>()) {}

std::vector<Tensor> Session::run(std::span<const Tensor> inputs, const RunOptions& options) const {
  return model_->run(inputs, *state_, {.stream = options.stream});
}

std::vector<Tensor> Session::run(const Feeds& feeds, const RunOptions& options) const {
  return run(detail::in_order(feeds, manifest().inputs), options);
}

void Session::run_into(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                       const RunOptions& options) const {
  const std::vector<TensorInfo>& infos = manifest().outputs;
  if (outputs.size() != infos.size())
    fail<InputError>("the model gives {} outputs, not {}", infos.size(), outputs.size());
  const auto checked_output = [&](std::size_t position, DType dtype, const Ints& shape) -> const Tensor& {
    const Tensor& given = outputs[position];
    if (given.dtype() == dtype && given.shape() == shape) return given;
    fail<InputError>("output '{}' is {}{}, not {}{}", infos[position].name, name_of(dtype), shape,
                     name_of(given.dtype()), given.shape());
  };
  const runtime::Allocator place = [&](std::size_t position, DType dtype, const Ints& shape,
                                       Device) -> std::optional<Tensor> {
    if (position >= outputs.size()) return std::nullopt;
    return checked_output(position, dtype, shape);
  };
  const Device device = outputs.empty() ? Device() : outputs.front().device();
  if (std::ranges::count(outputs, device, &Tensor::device) != std::ssize(outputs))
    fail<InputError>("the outputs must all be on one device");
  const std::vector<Tensor> results =
      model_->run(inputs, *state_, {.outputs_on = device, .stream = options.stream, .allocate = &place});
  for (std::size_t i = 0; i < results.size(); ++i)
    runtime::deliver(results[i], checked_output(i, results[i].dtype(), results[i].shape()), options.stream);
}

void Session::reset() const { state_->reset(); }

const Manifest& Session::manifest() const { return model_->manifest; }

const Report& Model::report() const { return model_->report; }

void Model::set_param(const std::string& name, const Tensor& value) const { model_->set_param(name, value); }

void Model::save(const std::filesystem::path& path, const Storage& storage) const { model_->save(path, storage); }

std::string Model::metadata() const { return model_->metadata(); }

Files Model::source_files() const { return model_->source_files(); }

std::vector<KernelProfile> Model::profile(const Feeds& feeds) const {
  const std::vector<Tensor> inputs = detail::in_order(feeds, manifest().inputs);
  return detail::median_profile([&](std::vector<KernelProfile>* profile) {
    detail::SessionState fresh;
    model_->run(model_->spared(inputs), fresh, {.profile = profile});
  });
}

void order_streams(Device device, void* producer, void* consumer) {
  const runtime::Driver& driver = runtime::driver_for(device);
  const runtime::Driver::Use use(driver);
  driver.order(producer, consumer);
}

Model load(const std::filesystem::path& path, const CompileOptions& options, const Storage& storage) {
  return Model(
      reporting_out_of_memory([&] { return std::make_shared<detail::CompiledModel>(path, options, storage); }));
}

std::string artifact_metadata(const std::filesystem::path& path) { return artifact::read_package(path).metadata; }

Model compile(const Source& source, const CompileOptions& options, const Progress& progress) {
  return Model(
      reporting_out_of_memory([&] { return std::make_shared<detail::CompiledModel>(source, options, progress); }));
}

}  // namespace ferrule
