// Compiling and running.
#include "model.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "ferrule/devices.hpp"
#include "ferrule/error.hpp"
#include "ferrule/verify.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

using namespace nb::literals;

std::vector<nb::str> names_of(const std::vector<TensorInfo>& tensors) {
  std::vector<nb::str> names;
  names.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) names.push_back(to_str(tensor.name));
  return names;
}

/// A session with its names as Python strings, so that a run neither makes nor hashes any.
class BoundSession {
 public:
  explicit BoundSession(Session session)
      : session_(std::move(session)),
        input_names_(names_of(session_.manifest().inputs)),
        output_names_(names_of(session_.manifest().outputs)) {}

  nb::dict run(const nb::dict& feeds, Stream stream) const {
    std::vector<Tensor> outputs = has_every_input(feeds) ? run_in_order(feeds, stream) : run_by_name(feeds, stream);
    nb::dict arrays;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const bool on_host = outputs[i].device().kind == Device::Kind::cpu;
      arrays[output_names_[i]] =
          on_host ? to_numpy(std::move(outputs[i])) : to_cuda_array(std::move(outputs[i]), stream);
    }
    return arrays;
  }

  const Session& session() const { return session_; }

 private:
  bool has_every_input(const nb::dict& feeds) const {
    return feeds.size() == input_names_.size() &&
           std::ranges::all_of(input_names_, [&](const nb::str& name) { return feeds.contains(name); });
  }

  std::vector<Tensor> run_in_order(const nb::dict& feeds, Stream& stream) const {
    std::vector<Tensor> inputs;
    inputs.reserve(input_names_.size());
    for (const nb::str& name : input_names_) inputs.push_back(to_tensor(name, feeds[name], stream));
    return without_gil([&] { return session_.run(inputs, {.stream = handle_of(stream)}); });
  }

  // The library knows best what to say about missing and unknown names.
  std::vector<Tensor> run_by_name(const nb::dict& feeds, Stream& stream) const {
    const Feeds named = to_feeds(feeds, stream);
    return without_gil([&] { return session_.run(named, {.stream = handle_of(stream)}); });
  }

  Session session_;
  std::vector<nb::str> input_names_;
  std::vector<nb::str> output_names_;
};

/// Builds one of the dataclasses in `ferrule._records`.
template <class... Fields>
nb::object record(const char* type, Fields&&... fields) {
  return nb::module_::import_("ferrule._records").attr(type)(std::forward<Fields>(fields)...);
}

template <class Item, class Convert>
nb::tuple tuple_of(const std::vector<Item>& items, Convert convert) {
  nb::list list;
  for (const Item& item : items) list.append(convert(item));
  return nb::tuple(list);
}

nb::object dim_record(const Dim& dim) {
  const std::optional<std::int64_t> size = dim.size();
  return size ? nb::cast(*size) : to_str(dim.text());
}

nb::object tensor_record(const TensorInfo& info) {
  return record("TensorInfo", to_str(info.name), to_numpy_dtype(info.dtype), tuple_of(info.shape, dim_record));
}

nb::object manifest_record(const Manifest& manifest) {
  return record("Manifest", tuple_of(manifest.inputs, tensor_record), tuple_of(manifest.outputs, tensor_record),
                tuple_of(manifest.states, tensor_record), tuple_of(manifest.params, tensor_record),
                to_str(manifest.encoding));
}

nb::object kernel_record(const KernelInfo& kernel) {
  return record("KernelInfo", kernel.kind, tuple_of(kernel.nodes, to_str));
}

void set_param(const Model& model, const std::string& name, nb::handle array) {
  Stream stream = 0;  // The library copies on the default stream.
  const Tensor value = to_tensor(to_str(name), array, stream);
  without_gil([&] { model.set_param(name, value); });
}

nb::tuple profile_model(const Model& model, const nb::dict& arrays) {
  Stream stream = 0;  // The library profiles on the default stream.
  const Feeds feeds = to_feeds(arrays, stream);
  return profile_records(without_gil([&] { return model.profile(feeds); }));
}

nb::tuple interpret_arrays(nb::handle model, const nb::dict& arrays) {
  Stream stream;
  const Source source = to_source(model);
  const Feeds feeds = to_feeds(arrays, stream);
  return tuple_of(without_gil([&] { return interpret(source, feeds); }),
                  [](const Tensor& tensor) { return to_numpy(tensor); });
}

nb::object verification_record(nb::handle model, const nb::dict& arrays, const CompileOptions& options) {
  Stream stream;
  const Source source = to_source(model);
  const Feeds feeds = to_feeds(arrays, stream);
  const Verification result = without_gil([&] { return verify(source, feeds, options); });
  return record("Verification", to_str(name_of(result.verdict)), to_str(result.node), result.error, result.tolerance,
                to_str(result.message));
}

/// What ZipMap stands for. In Python this would take longer than the model.
nb::list rows_as_dicts(const nb::list& keys, nb::handle array) {
  const Tensor rows = from_numpy(array);
  if (rows.dtype() != DType::f32 || rows.shape().size() != 2 || std::cmp_not_equal(rows.shape()[1], keys.size()))
    throw nb::value_error("expected rows of float32, with a column for each key");
  nb::list dicts;
  const float* next = rows.values<float>().data();
  for (std::int64_t row = 0; row < rows.shape()[0]; ++row) {
    const nb::dict entries;
    for (const nb::handle key : keys) entries[key] = nb::float_(*next++);
    dicts.append(entries);
  }
  return dicts;
}

}  // namespace

Tensor to_tensor(nb::handle name, nb::handle array, Stream& stream) {
  try {
    return is_numpy(array) ? from_numpy(array) : from_dlpack(name, array, stream);
  } catch (const InputError& error) {
    throw InputError("input '" + text_of(name) + "': " + error.what());
  }
}

Feeds to_feeds(const nb::dict& arrays, Stream& stream) {
  Feeds feeds;
  for (const auto& [name, array] : arrays) feeds[text_of(name)] = to_tensor(name, array, stream);
  return feeds;
}

nb::tuple profile_records(const std::vector<KernelProfile>& profile) {
  return tuple_of(profile, [](const KernelProfile& row) {
    return record("KernelProfile", kernel_record(row.kernel), row.seconds, row.flops, row.bytes,
                  row.peak_flops_per_second, row.peak_bytes_per_second, row.share_of_limit(),
                  nb::tuple(nb::cast(row.shape)), nb::tuple(nb::cast(row.depth)), row.code, row.is_cached());
  });
}

nb::tuple tensor_records(const std::vector<TensorInfo>& infos) { return tuple_of(infos, tensor_record); }

Source to_source(nb::handle source) {
  if (nb::isinstance<Graph>(source)) return nb::cast<Graph>(source);
  if (!nb::isinstance<nb::bytes>(source)) return nb::cast<std::filesystem::path>(source);
  const auto bytes = nb::borrow<nb::bytes>(source);
  return std::span(static_cast<const std::byte*>(bytes.data()), bytes.size());
}

void bind_model(nb::module_& module) {
  nb::class_<BoundSession>(module, "Session")
      .def("run", &BoundSession::run, "feeds"_a, "stream"_a.none())
      .def("reset", [](const BoundSession& self) { without_gil([&] { self.session().reset(); }); })
      .def("has_encoding", [](const BoundSession& self) { return !self.session().manifest().encoding.empty(); })
      .def("manifest", [](const BoundSession& self) { return manifest_record(self.session().manifest()); });

  nb::class_<Model>(module, "Model")
      .def("default_session", [](const Model& self) { return BoundSession(self); })
      .def("new_session", [](const Model& self) { return BoundSession(self.session()); })
      .def("report", [](const Model& self) { return to_json(self.report()); })
      .def("set_param", set_param)
      .def("metadata", &Model::metadata)
      .def("source_files",
           [](const Model& self) {
             nb::dict files;
             for (const auto& [name, content] : without_gil([&] { return self.source_files(); }))
               files[to_str(name)] = nb::bytes(content.data(), content.size());
             return files;
           })
      .def("save",
           [](const Model& self, const std::filesystem::path& path, const std::filesystem::path& constants_dir) {
             without_gil([&] { self.save(path, {constants_dir}); });
           })
      .def("profile", profile_model);

  nb::enum_<Level>(module, "Level")
      .value("hir", Level::hir)
      .value("mir", Level::mir)
      .value("lir", Level::lir)
      .value("code", Level::code);

  bind_device_tensor(module);
  module.def("order_streams", [](int gpu, std::uintptr_t producer, std::uintptr_t consumer) {
    order_streams({Device::Kind::cuda, gpu}, handle_of(producer), handle_of(consumer));
  });
  module.def("compile", [](nb::handle model, const CompileOptions& options) {
    return without_gil([&, source = to_source(model)] { return compile(source, options); });
  });
  module.def("load", [](const std::filesystem::path& path, const CompileOptions& options,
                        const std::filesystem::path& constants_dir) {
    return without_gil([&] { return load(path, options, {constants_dir}); });
  });
  module.def("inspect", [](nb::handle model, Level level, const CompileOptions& options) {
    return to_str(without_gil([&, source = to_source(model)] { return inspect(source, level, options); }));
  });
  module.def("manifest_of", [](nb::handle model) { return manifest_record(manifest_of(to_source(model), {})); });
  module.def("rows_as_dicts", rows_as_dicts);
  module.def("interpret", interpret_arrays);
  module.def("verify", verification_record);
  module.def("cache_stats", [](const CompileOptions& options) {
    const CacheStats stats = cache_stats(options);
    return record("CacheStats", stats.hits, stats.misses, stats.entries);
  });
  module.def("clear_cache", clear_cache);
  module.def("devices", [] {
    nb::list all;
    for (const DeviceInfo& each : devices())
      all.append(record("DeviceInfo", each.device, each.name, each.target, each.free_bytes, each.obstacle));
    return all;
  });
}

}  // namespace ferrule::python
