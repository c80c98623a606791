// Sequences and optionals are lists that exist only at import, so their lengths and positions decide structure.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

// Each element is a node of the graph.
constexpr Int max_length = 1 << 16;

Values sequence_at(Call& call, std::size_t i) {
  if (call.item(i).kind != Item::Kind::sequence) fail("input {} must be a sequence", i);
  return call.item(i).sequence;
}

/// The position in input `i`, which may count from the back, and must be at most `last`.
Int position_at(Call& call, std::size_t i, Int length, Int last) {
  const Int position = call.has(i) ? call.fixed_integers(scalar_input(call, i)).front() : last;
  if (position < -length || position > last || last < 0) {
    fail("position {} is out of range for a sequence of {}", position, length);
  }
  return position < 0 ? position + length : position;
}

Item element_of(Call& call) {
  const Values list = sequence_at(call, 0);
  return list[position_at(call, 1, std::ssize(list), std::ssize(list) - 1)];
}

Item insert(Call& call) {
  Values list = sequence_at(call, 0);
  if (std::ssize(list) == max_length) fail("a sequence holds at most {} tensors", max_length);
  list.insert(list.begin() + position_at(call, 2, std::ssize(list), std::ssize(list)), call.input(1));
  return Item(list);
}

Item erase(Call& call) {
  Values list = sequence_at(call, 0);
  list.erase(list.begin() + position_at(call, 1, std::ssize(list), std::ssize(list) - 1));
  return Item(list);
}

Item empty(Call& call) {
  call.ignore("dtype");  // The elements bring their own.
  return Item(Values{});
}

Item join(Call& call) {
  return (call.flag("new_axis") ? stack(call.b, sequence_at(call, 0), call.integer("axis"))
                                : concat(call.b, sequence_at(call, 0), call.integer("axis")));
}

Item split(Call& call) {
  Builder& b = call.b;
  const Value x = call.input(0);
  const int axis = checked_axis(call.integer("axis", 0), x->rank());
  const bool keeps_axis = call.flag("keepdims", true) || call.has(1);
  Exprs lengths = call.has(1) && call.input(1)->rank() > 0 ? call.sizes(call.input(1)) : Exprs{};
  if (lengths.empty()) {
    const Int each = call.has(1) ? call.fixed_integers(scalar_input(call, 1)).front() : 1;
    const Int total = call.fixed(x->extent(axis));
    if (each < 1 || total / each > max_length) fail("cannot split {} elements into pieces of {}", total, each);
    for (Int left = total; left > 0; left -= each) lengths.emplace_back(std::min(left, each));
  }
  Values pieces;
  const Exprs starts = sym::running_sums(lengths);
  for (std::size_t i = 0; i < lengths.size(); ++i)
    pieces.push_back(keeps_axis ? slice(b, x, axis, starts[i], lengths[i]) : pick(b, x, axis, starts[i]));
  b.unify(starts.back(), x->extent(axis), "the lengths must add up to the axis");
  return Item(pieces);
}

Item map_over(Call& call) {
  const GraphProto& body = call.graph("body");
  const std::size_t length = sequence_at(call, 0).size();
  Items outputs(body.outputs.size(), Item(Values{}));
  for (std::size_t position = 0; position < length; ++position) {
    Items arguments;
    for (std::size_t i = 0; i < call.input_count(); ++i) {
      const Item& item = call.item(i);
      if (!item.value && item.sequence.size() != length) fail("the sequences must have one length");
      arguments.push_back(as_strings_if(item.holds_strings, item.value ? item.value : item.sequence[position]));
    }
    const Items results = call.call_graph(call.b, body, arguments);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!results[i].value) fail("its body must give tensors");
      outputs[i].sequence.push_back(results[i].value);
      outputs[i].holds_strings = results[i].holds_strings;
    }
  }
  return call.set_all(outputs);
}

Item wrap(Call& call) {
  call.ignore("type");  // An empty optional is never read.
  return call.item(0);
}

Item unwrap(Call& call) {
  if (!call.has(0)) fail("the optional is empty");
  return call.item(0);
}

}  // namespace

OpRows sequence_ops() {
  return {
      {"ConcatFromSequence", join},
      {"Optional", wrap},
      {"OptionalGetElement", unwrap},
      {"OptionalHasElement", [](Call& call) -> Item { return scalar(call.b, call.has(0) ? 1 : 0, DType::boolean); }},
      {"SequenceAt", element_of},
      {"SequenceConstruct", [](Call& call) { return Item(call.inputs()); }},
      {"SequenceEmpty", empty},
      {"SequenceErase", erase},
      {"SequenceInsert", insert},
      {"SequenceLength", [](Call& call) -> Item { return number(call.b, std::ssize(sequence_at(call, 0))); }},
      {"SequenceMap", map_over},
      {"SplitToSequence", split},
  };
}

}  // namespace ferrule::onnx
