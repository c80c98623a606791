// Language models.
#include "ferrule/llm.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.hpp"
#include "numpy.hpp"

namespace ferrule::python {
namespace {

nb::list as_tuples(const std::vector<llm::Token>& tokens) {
  nb::list tuples;
  for (const auto& [prompt, id, logprob, top_logprobs] : tokens)
    tuples.append(nb::make_tuple(prompt, id, logprob, top_logprobs));
  return tuples;
}

void bind_settings(nb::module_& module) {
  using namespace llm;
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<>())
      .def_rw("context", &LoadOptions::context)
      .def_rw("sequences", &LoadOptions::sequences)
      .def_rw("speculates", &LoadOptions::speculates)
      .def_rw("keeps_f32", &LoadOptions::keeps_f32)
      .def_rw("repetition_penalty", &LoadOptions::repetition_penalty)
      .def_rw("adapter", &LoadOptions::adapter)
      .def_rw("quantize", &LoadOptions::quantize)
      .def_rw("kv_cache_type", &LoadOptions::kv_cache_type)
      .def_rw("cache_tokens", &LoadOptions::cache_tokens);
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<>())
      .def_rw("max_tokens", &Sampling::max_tokens)
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("seed", &Sampling::seed)
      .def_rw("stop_tokens", &Sampling::stop_tokens)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("logit_bias", &Sampling::logit_bias)
      .def_rw("top_logprobs", &Sampling::top_logprobs)
      .def_rw("is_constrained", &Sampling::is_constrained);
}

}  // namespace

void bind_llm(nb::module_& module) {
  using namespace llm;
  bind_settings(module);

  // These take the scheduler's lock, which is never held while the model runs.
  nb::class_<Generation>(module, "Generation")
      .def("next", [](Generation& self) { return as_tuples(without_gil([&] { return self.next(); })); })
      .def("take", [](Generation& self) { return as_tuples(self.take()); })
      .def("is_over", &Generation::is_over)
      .def("finish_reason",
           [](const Generation& self, std::size_t prompt) -> std::optional<std::string> {
             switch (self.finish_reason(prompt)) {
               case FinishReason::stop: return "stop";
               case FinishReason::length: return "length";
               case FinishReason::cancelled: return "cancelled";
               default: return std::nullopt;
             }
           })
      .def("allow",
           [](Generation& self, const nb::bytes& mask, std::size_t prompt) {
             std::vector<std::uint32_t> words(mask.size() / sizeof(std::uint32_t));
             std::memcpy(words.data(), mask.data(), words.size() * sizeof(std::uint32_t));
             self.allow(std::move(words), prompt);
           })
      .def("cancel", &Generation::cancel, nb::arg("prompt") = nb::none())
      .def("number", &Generation::number)
      .def("statistics", [](const Generation& self) {
        const Statistics all = self.statistics();
        return nb::make_tuple(all.prompt_tokens, all.computed_prompt_tokens, all.generated_tokens, all.drafts,
                              all.accepted_drafts, all.prefill_seconds, all.decode_seconds);
      });

  nb::class_<LanguageModel>(module, "LanguageModel")
      .def("logits", [](const LanguageModel& self,
                        const Tokens& tokens) { return to_numpy(without_gil([&] { return self.logits(tokens); })); })
      .def("generate", &LanguageModel::generate)
      .def("reset", [](const LanguageModel& self) { without_gil([&] { self.reset(); }); })
      .def("usage",
           [](const LanguageModel& self) {
             const Usage now = self.usage();
             return nb::make_tuple(now.running, now.waiting, now.pages, now.used_pages, now.preemptions);
           })
      .def("run_in_background", &LanguageModel::run_in_background)
      .def("wait_for_news",
           [](const LanguageModel& self, double seconds) {
             return without_gil([&] { return self.wait_for_news(std::chrono::duration<double>(seconds)); });
           })
      .def("description", [](const LanguageModel& self) { return to_str(self.description()); })
      .def("model", [](const LanguageModel& self) { return self.model(); });

  module.def("load_language_model", [](const std::filesystem::path& path, const CompileOptions& options,
                                       LoadOptions loading, const Progress& progress) {
    loading.progress = progress;
    return without_gil([&] { return LanguageModel(path, options, loading); });
  });
}

}  // namespace ferrule::python
