// Language models.
#include "ferrule/llm.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "numpy.hpp"

namespace ferrule::python {

void bind_llm(nb::module_& module) {
  using namespace llm;
  using namespace nb::literals;
  using Int = std::int64_t;

  nb::class_<Generation>(module, "Generation")
      .def("next",
           [](Generation& self) {
             nb::list tokens;
             for (const auto& [prompt, id] : without_gil([&] { return self.next(); }))
               tokens.append(nb::make_tuple(prompt, id));
             return tokens;
           })
      .def("statistics", [](const Generation& self) {
        const Statistics& all = self.statistics();
        return nb::make_tuple(all.prompt_tokens, all.computed_prompt_tokens, all.generated_tokens, all.drafts,
                              all.accepted_drafts, all.prefill_seconds, all.decode_seconds);
      });

  nb::class_<LanguageModel>(module, "LanguageModel")
      .def("logits", [](const LanguageModel& self,
                        const Tokens& tokens) { return to_numpy(without_gil([&] { return self.logits(tokens); })); })
      .def(
          "generate",
          [](const LanguageModel& self, const std::vector<Tokens>& prompts, Int max_tokens, double temperature,
             Int top_k, double top_p, std::optional<std::uint64_t> seed, const std::optional<Tokens>& stop_tokens) {
            return without_gil(
                [&] { return self.generate(prompts, {max_tokens, temperature, top_k, top_p, seed, stop_tokens}); });
          },
          "prompts"_a, "max_tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a, "seed"_a.none(), "stop_tokens"_a.none())
      .def("reset", [](const LanguageModel& self) { without_gil([&] { self.reset(); }); })
      .def("description", [](const LanguageModel& self) { return to_str(self.description()); })
      .def("model", [](const LanguageModel& self) { return self.model(); });

  module.def(
      "load_language_model",
      [](const std::filesystem::path& path, const CompileOptions& options, Int context, Int sequences, bool speculates,
         bool keeps_f32, const Progress& progress, std::optional<double> repetition_penalty,
         const std::string& adapter) {
        const LoadOptions loading{context, sequences, speculates, keeps_f32, progress, repetition_penalty, adapter};
        return without_gil([&] { return LanguageModel(path, options, loading); });
      },
      "path"_a, "options"_a, "context"_a, "sequences"_a, "speculates"_a, "keeps_f32"_a, "progress"_a,
      "repetition_penalty"_a.none(), "adapter"_a);
}

}  // namespace ferrule::python
