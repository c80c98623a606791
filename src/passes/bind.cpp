// Bakes values for params into the graph. Packed blocks are decoded by ops on constants, which then fold.
#include "base/spelling.hpp"
#include "ops/params.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

constexpr Int block_elements = 32;
constexpr Int scale_bytes = 2;

Value plain(Builder& b, const Node& param, const Tensor& given) {
  if (given.shape() != *fixed_sizes(param.shape()) || (is_float(given.dtype()) && !is_float(param.dtype()))) {
    fail<OptionError>("option 'param_bindings' gives {}{} for '{}', which is {}", name_of(given.dtype()), given.shape(),
                      name_of(&param), to_string(param.type));
  }
  return cast(b, constant(b, given), param.dtype());
}

// A block is an f16 scale, then 32 signed bytes, or 16 bytes whose low halves come first and are offset by 8.
Value decoded(Builder& b, const Node& param, const PackedBlocks& packed) {
  const bool is_bytes = packed.format == PackedBlocks::Format::q8_0;
  const Int block_bytes = scale_bytes + (is_bytes ? block_elements : block_elements / 2);
  const Int count = *param.elements().constant() / block_elements;
  if (!is_float(param.dtype()) || param.rank() == 0 || *param.extent(-1).constant() % block_elements != 0) {
    fail<OptionError>("option 'quant_param_bindings' needs floats in rows of a multiple of {}, and '{}' is {}",
                      block_elements, name_of(&param), to_string(param.type));
  }
  if (packed.data.size() != count * block_bytes) {
    fail<OptionError>("option 'quant_param_bindings' gives {} bytes for '{}', and its {} blocks take {}",
                      packed.data.size(), name_of(&param), count, count * block_bytes);
  }
  const Value blocks = reshape(b, constant(b, packed.data), {count, block_bytes});
  const auto byte = [&](Int position) { return cast(b, slice(b, blocks, 1, position, 1), DType::u16); };
  const Value scales = bitcast(b, add(b, byte(0), map(b, Scalar::shift_left, {byte(1), 8})), DType::f16);
  const Value codes = slice(b, blocks, 1, scale_bytes, block_bytes - scale_bytes);
  Value values = cast(b, bitcast(b, codes, DType::i8), DType::f32);
  if (!is_bytes) {
    const Value halves = concat(b, {map(b, Scalar::bit_and, {codes, 15}), map(b, Scalar::shift_right, {codes, 4})}, 1);
    values = sub(b, cast(b, halves, DType::f32), 8);
  }
  return cast(b, reshape(b, mul(b, values, cast(b, scales, DType::f32)), param.shape()), param.dtype());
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
