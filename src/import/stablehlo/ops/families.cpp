#include "import/stablehlo/ops/families.hpp"

#include <set>

namespace ferrule::stablehlo {
namespace {

Converters all_converters() {
  Converters all;
  for (const auto family : {complex_ops, control_ops, convolution_ops, elementwise_ops, indexing_ops,
                            linear_algebra_ops, movement_ops, product_ops, reduction_ops, sorting_ops, window_ops}) {
    all.merge(family());
  }
  for (const auto& [name, on_complex] : complex_arithmetic()) {
    const auto either_kind = [on_real = all.at(name).conversion, on_complex = on_complex](Call& call) {
      return call.result_type().is_complex || is_complex(call.item(0)) ? on_complex(call) : on_real(call);
    };
    all[name] = {either_kind, Converter::handled};
  }
  return all;
}

}  // namespace

const Converter* converter_for(std::string_view key) {
  static const Converters all = all_converters();
  const auto found = all.find(key);
  return found == all.end() ? nullptr : &found->second;
}

std::string_view why_refused(std::string_view key) {
  static const std::set<std::string_view> collectives{"sdy.manual_computation",
                                                      "stablehlo.all_gather",
                                                      "stablehlo.all_reduce",
                                                      "stablehlo.all_to_all",
                                                      "stablehlo.collective_broadcast",
                                                      "stablehlo.collective_permute",
                                                      "stablehlo.partition_id",
                                                      "stablehlo.recv",
                                                      "stablehlo.reduce_scatter",
                                                      "stablehlo.replica_id",
                                                      "stablehlo.send"};
  if (collectives.contains(key)) return "it is a collective, and Ferrule compiles for one device";
  if (key == "stablehlo.rng" || key == "stablehlo.rng_bit_generator")
    return "its numbers depend on the implementation. Use JAX's default keys, threefry2x32";
  if (key.starts_with('@')) return "Ferrule does not have the code that it calls";
  if (key.starts_with("chlo.")) return "unknown op. jax.export.export writes it in plain StableHLO";
  return "unknown op";
}

Items convert(const Converter& converter, Call& call) {
  // A custom call ends with the shapes of its dynamic results, which follow from its other operands anyway.
  call.operands.resize(std::max<Int>(call.size() - std::ssize(call.integers("indices_of_shape_operands")), 0));
  const bool has_complex = std::ranges::any_of(call.operands, is_complex);
  if (has_complex && converter.on_complex == Converter::refused) fail("it is not supported for complex numbers");
  Items results = converter.conversion(call).items;
  if (!has_complex || converter.on_complex == Converter::handled) return results;
  call.is_on_imaginary_part = true;
  const Items imaginary = converter.conversion(call).items;
  for (std::size_t i = 0; i < results.size(); ++i) results[i].imaginary = imaginary[i].real;
  return results;
}

}  // namespace ferrule::stablehlo
