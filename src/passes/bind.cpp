// Bakes values for params into the graph.
#include "base/spelling.hpp"
#include "ops/blocks.hpp"
#include "ops/params.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

Value plain(Builder& b, const Node& param, const Tensor& given) {
  if (given.shape() != *fixed_sizes(param.shape()) || (is_float(given.dtype()) && !is_float(param.dtype()))) {
    fail<OptionError>("option 'param_bindings' gives {}{} for '{}', which is {}", name_of(given.dtype()), given.shape(),
                      name_of(&param), to_string(param.type));
  }
  return cast(b, constant(b, given), param.dtype());
}

Value decoded(Builder& b, const Node& param, const PackedBlocks& packed) {
  try {
    if (!is_float(param.dtype())) fail("it is not floats");
    return cast(b, decode(b, packed, *fixed_sizes(param.shape()), false), param.dtype());
  } catch (const ModelError& error) {
    fail<OptionError>("option 'quant_param_bindings' cannot serve '{}', which is {}: {}", name_of(&param),
                      to_string(param.type), error.what());
  }
}

}  // namespace

Graph bind_params(const Graph& graph, const CompileOptions& options) {
  Names known;
  for (const Value param : params_of(graph)) known.push_back(name_of(param));
  const auto check = [&](const char* option, const std::string& name) {
    if (std::ranges::count(known, name) > 0) return;
    fail<OptionError>("option '{}' names '{}', which the model lacks. {}", option, name,
                      suggestion(name, known, "params"));
  };
  const ParamBindings& arrays = options.param_bindings();
  const QuantParamBindings& packed = options.quant_param_bindings();
  for (const std::string& name : options.params()) check("params", name);
  for (const auto& [name, tensor] : arrays) check("param_bindings", name);
  for (const auto& [name, blocks] : packed) {
    check("quant_param_bindings", name);
    if (arrays.contains(name)) fail<OptionError>("'{}' is in both param_bindings and quant_param_bindings", name);
  }
  return replace_params(graph, [&](Builder& b, const Node& param) {
    const std::string& name = name_of(&param);
    return arrays.contains(name)   ? plain(b, param, arrays.at(name))
           : packed.contains(name) ? decoded(b, param, packed.at(name))
                                   : nullptr;
  });
}

}  // namespace ferrule::passes
