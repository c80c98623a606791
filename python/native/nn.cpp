// The blocks and layers behind `ferrule.nn`.
#include "ferrule/nn.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "graph.hpp"

namespace ferrule::python {
namespace {

using Weights = std::map<std::string, Value>;

nn::LlamaWeights llama_weights(const Weights& w) {
  return {w.at("attention_norm"),
          w.at("query"),
          w.at("key"),
          w.at("value"),
          w.at("output"),
          w.at("mlp_norm"),
          {w.at("gate"), w.at("up"), w.at("down")}};
}

template <class Field>
Field field(nb::handle record, const char* name) {
  return nb::cast<Field>(record.attr(name));
}

nn::RopeOptions rope_options(nb::handle rope) {
  return {field<double>(rope, "base"), field<std::int64_t>(rope, "rotated"), field<bool>(rope, "interleaved")};
}

nn::DecoderOptions decoder_options(nb::handle options) {
  return {field<std::int64_t>(options, "heads"), field<std::int64_t>(options, "kv_heads"),
          field<double>(options, "epsilon"), rope_options(options.attr("rope")),
          field<std::int64_t>(options, "cache_capacity")};
}

}  // namespace

void bind_nn(nb::module_& module) {
  module.def("linear", nn::linear);
  module.def("embedding", nn::embedding);
  module.def("layer_norm", nn::layer_norm);
  module.def("rms_norm", nn::rms_norm);
  module.def("batch_norm", nn::batch_norm);
  module.def("conv",
             [](const Value& x, const std::string& name, std::int64_t outputs, const Axes& kernel, const Axes& strides,
                const Axes& padding, const Axes& dilations, std::int64_t groups, bool has_bias) {
               return nn::conv(x, name, outputs, kernel, {strides, padding, dilations, groups}, has_bias);
             });
  module.def("rope", [](const Value& x, const Value& positions, nb::handle rope) {
    return nn::rope(x, positions, rope_options(rope));
  });
  module.def("swiglu", [](const Value& x, const Value& gate, const Value& up, const Value& down,
                          const std::string& label) { return nn::swiglu(x, {gate, up, down}, label); });
  module.def("llama_block", [](const Value& x, const Weights& weights, nb::handle options, const std::string& label) {
    return nn::llama_block(x, llama_weights(weights), decoder_options(options), label);
  });
  module.def("mtp_head",
             [](const Value& ids, const Value& hidden, const Weights& w, nb::handle options, const std::string& label) {
               return nn::mtp_head(
                   ids, hidden,
                   {w.at("embedding"), w.at("embedding_norm"), w.at("hidden_norm"), w.at("projection"),
                    llama_weights(w), w.at("query_norm"), w.at("key_norm"), w.at("final_norm"), w.at("vocabulary")},
                   decoder_options(options), label);
             });
  module.def(
      "gated_delta_net",
      [](const Value& q, const Value& k, const Value& v, const Value& decay, const Value& beta,
         const std::optional<Value>& state, const std::string& label) {
        const nn::DeltaNetResult result = nn::gated_delta_net(q, k, v, decay, beta, state, label);
        return std::pair(result.output, result.state);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace ferrule::python
