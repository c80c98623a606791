// A program takes and gives only numeric tensors, so each other input or output `x` of a model is carried by several:
//
//   strings                 x: their codes
//   sequence or optional    x: all elements, flattened and joined; x:ranks: one for each; x:sizes: their shapes, joined
//   map, or sequence of     x: the values, with a row for each map of a sequence; x:keys
//   optional sequence       those of the sequence, and x:present, which has one element or none
//
// Which tensors those are follows from the declared type alone, so it is the same for every specialization.
#pragma once

#include "import/onnx/call.hpp"

namespace ferrule::onnx {

/// Those that no initializer gives a value.
std::vector<const ValueInfoProto*> fed_inputs(const ModelProto& model);

std::vector<ir::Port> carriers_of(const ValueInfoProto& info);
/// The value that the inputs of `call` carry.
Item unpacked(Call& call, const ValueInfoProto& info);
/// One tensor for each carrier.
std::vector<ir::Output> packed(Builder& b, const ValueInfoProto& info, const Item& item);

}  // namespace ferrule::onnx
