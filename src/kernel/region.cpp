#include "kernel/region.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "graph/graph.hpp"

namespace ferrule::lir {
namespace {

using Kind = Instruction::Kind;
using Word = std::uint32_t;

enum StepKind : std::uint8_t { activation, cast, binary, compare, where };
enum Activation : std::uint8_t { gelu, gelu_approx, silu, relu, sigmoid, rsqrt = 9 };
constexpr Word from_step = Word{1} << 31;
constexpr int none = -1;

static_assert(static_cast<int>(DType::f16) == 9 && static_cast<int>(DType::bf16) == 10, "region.cuh has these codes");

/// The scalar ops that are one step each. docs/options.md lists the codes.
std::optional<std::pair<Word, Word>> code_of(Scalar op) {
  using S = Scalar;
  static const std::map<Scalar, std::pair<Word, Word>> codes{
      {S::tanh, {activation, 5}}, {S::exp, {activation, 6}},  {S::log, {activation, 7}},    {S::sqrt, {activation, 8}},
      {S::neg, {activation, 10}}, {S::abs, {activation, 11}}, {S::round, {activation, 12}}, {S::sin, {activation, 13}},
      {S::cos, {activation, 14}}, {S::tan, {activation, 15}}, {S::atan, {activation, 16}},  {S::add, {binary, 0}},
      {S::sub, {binary, 1}},      {S::mul, {binary, 2}},      {S::div, {binary, 3}},        {S::max, {binary, 4}},
      {S::min, {binary, 5}},      {S::pow, {binary, 6}},      {S::eq, {compare, 0}},        {S::ne, {compare, 1}},
      {S::lt, {compare, 2}},      {S::le, {compare, 3}}};
  return codes.contains(op) ? std::optional(codes.at(op)) : std::nullopt;
}

/// Finds the activations again that `ops/elementwise.cpp` writes in scalar ops. Each gives its operand, or `none`.
class Patterns {
 public:
  explicit Patterns(const Kernel& kernel) : body_(kernel.body) {}

  std::optional<std::pair<Activation, int>> match(int id) const {
    const int halved = beside(operand(id, Scalar::mul, 0), Scalar::mul, 0.5);
    const int step = beside(operand(id, Scalar::mul, 1), Scalar::add, 1);
    if (halved != none && beside(operand(step, Scalar::erf), Scalar::mul, std::sqrt(0.5)) == halved)
      return {{gelu, halved}};
    if (const int x = operand(id, Scalar::mul, 0), gate = logistic(operand(id, Scalar::mul, 1)); gate != none) {
      if (gate == x || cubic(gate) == x) return {{gate == x ? silu : gelu_approx, x}};
    }
    if (const int x = logistic(id); x != none) return {{sigmoid, x}};
    if (const int x = beside(id, Scalar::max, 0); x != none) return {{relu, x}};
    if (const int x = operand(reciprocal(id), Scalar::sqrt); x != none) return {{rsqrt, x}};
    return std::nullopt;
  }

 private:
  int operand(int id, Scalar op, int position = 0) const {
    return id != none && body_[id].kind == Kind::scalar && body_[id].op == op ? body_[id].operands[position] : none;
  }
  bool is_number(int id, double number) const {
    return id != none && body_[id].kind == Kind::constant &&
           static_cast<float>(body_[id].number.real) == static_cast<float>(number);
  }
  int beside(int id, Scalar op, double number) const {
    return is_number(operand(id, op, 1), number) ? operand(id, op) : none;
  }
  int reciprocal(int id) const { return is_number(operand(id, Scalar::div), 1) ? operand(id, Scalar::div, 1) : none; }
  int logistic(int id) const {
    return operand(operand(beside(reciprocal(id), Scalar::add, 1), Scalar::exp), Scalar::neg);
  }
  int cubic(int id) const {
    const int x = beside(operand(id, Scalar::mul, 0), Scalar::mul, std::sqrt(8 / std::numbers::pi));
    const int square = beside(beside(operand(id, Scalar::mul, 1), Scalar::add, 1), Scalar::mul, 0.044715);
    return operand(square, Scalar::mul, 0) == x && operand(square, Scalar::mul, 1) == x ? x : none;
  }

  const std::vector<Instruction>& body_;
};

class Encoder {
 public:
  Encoder(const Kernel& kernel, const Exprs& shape) : kernel_(kernel), patterns_(kernel) {
    // A kernel has no axes of size 1. The prologue needs them back, and the others in row-major order.
    Exprs kept = shape;
    std::erase(kept, Expr(1));
    region_.extents = shape.size() == 4 && kept == kernel.extents ? shape : kernel.extents;
    is_image_ = region_.extents == shape && shape.size() == 4;
    position_ = ir::coordinates_of(region_.extents);
    std::ranges::copy_if(position_, std::back_inserter(renamed_), [](Expr along) { return along != 0; });
  }

  std::optional<Region> encode() {
    const auto result = word_for(kernel_.only_store().value);
    const auto output = affine(kernel_.only_store().access, position_);
    if (!result || !output) return std::nullopt;
    if ((*result & from_step) == 0) region_.steps.push_back({cast, 0, *result, 0});
    region_.output = *output;
    const bool fits = region_.steps.size() <= Region::max_steps && region_.inputs.size() <= Region::max_inputs;
    return fits ? std::optional(region_) : std::nullopt;
  }

 private:
  /// The access as a sum of multiples of `terms`, if it is one.
  std::optional<Region::Operand> affine(const Access& access, const Exprs& terms) const {
    if (kernel_.buffers[access.buffer] != DType::f32 || !access.guards.empty()) return std::nullopt;
    const Expr offset = sym::substitute(access.offset, sym::at(renamed_));
    const Exprs origin(terms.size(), 0);
    const Expr start = sym::substitute(offset, sym::at(origin));
    Region::Operand operand{access.buffer};
    Expr rebuilt = start;
    for (std::size_t axis = 0; axis < terms.size(); ++axis) {
      Exprs moved = origin;
      moved[axis] = terms[axis] == position_[axis] ? 1 : 2;
      operand.strides.push_back(terms[axis] == 0 ? 0 : sym::substitute(offset, sym::at(moved)) - start);
      rebuilt += operand.strides.back() * terms[axis];
    }
    const Int first = start.constant().value_or(-1);
    operand.offset = static_cast<Word>(first);
    return rebuilt == offset && first == operand.offset ? std::optional(operand) : std::nullopt;
  }

  std::optional<Word> input_for(const Instruction& instruction) {
    std::optional<Region::Operand> input =
        Region::Operand{.number = static_cast<float>(to_double(instruction.number, instruction.dtype))};
    if (instruction.kind == Kind::load) input = affine(instruction.access, position_);
    if (!input && is_image_ && !region_.resized_input) {
      input = affine(instruction.access,
                     {position_[0], position_[1], sym::floor_div(position_[2], 2), sym::floor_div(position_[3], 2)});
      region_.resized_input = region_.inputs.size();
    }
    if (!input) return std::nullopt;
    region_.inputs.push_back(*input);
    return region_.inputs.size() - 1;
  }

  std::optional<Word> step(Word kind, Word sub, const std::vector<int>& operands) {
    std::vector<Word> words;
    for (const int operand : operands) {
      const auto word = word_for(operand);
      if (!word) return std::nullopt;
      words.push_back(*word);
    }
    words.resize(3);
    region_.steps.push_back(kind == where ? std::array{kind, words[0], words[1], words[2]}
                                          : std::array{kind, sub, words[0], words[1]});
    return from_step | (region_.steps.size() - 1);
  }

  std::optional<Word> encoded(int id) {
    const Instruction& instruction = kernel_.body[id];
    const DType dtype = instruction.dtype;
    if (dtype != DType::f32 && dtype != DType::boolean && !is_half(dtype)) return std::nullopt;
    if (instruction.kind == Kind::load || instruction.kind == Kind::constant) return input_for(instruction);
    if (instruction.kind != Kind::scalar) return std::nullopt;
    if (const auto found = patterns_.match(id)) return step(activation, found->first, {found->second});
    if (instruction.op == Scalar::select) return step(where, 0, instruction.operands);
    if (instruction.op == Scalar::cast && dtype != DType::boolean)
      return step(cast, is_half(dtype) ? static_cast<Word>(dtype) : 0, instruction.operands);
    const auto code = code_of(instruction.op);
    return code ? step(code->first, code->second, instruction.operands) : std::nullopt;
  }

  std::optional<Word> word_for(int id) {
    if (!words_.contains(id)) words_.emplace(id, encoded(id));
    return words_[id];
  }

  const Kernel& kernel_;
  const Patterns patterns_;
  Region region_;
  bool is_image_;
  Exprs position_;
  Exprs renamed_;  ///< The region's coordinate for each of the kernel's.
  std::map<int, std::optional<Word>> words_;
};

}  // namespace

std::optional<Region> region_of(const Kernel& kernel, const Exprs& shape) {
  if (!kernel.is<Elementwise>() || kernel.axes() > Region::max_axes || !kernel.has_one_plain_store())
    return std::nullopt;
  if (kernel.buffers.size() > Region::max_inputs + 1 || kernel.has(Kind::check)) return std::nullopt;
  return Encoder(kernel, shape).encode();
}

Region substituted(Region region, const sym::Substitution& replacement) {
  region.extents = sym::substitute(region.extents, replacement);
  region.output.strides = sym::substitute(region.output.strides, replacement);
  for (Region::Operand& input : region.inputs) input.strides = sym::substitute(input.strides, replacement);
  return region;
}

Exprs words_of(const Region& region) {
  Exprs words;
  for (const Region::Operand& input : region.inputs) words.emplace_back(Int{input.offset});
  words.resize(Region::max_inputs);
  for (const auto& step : region.steps) {
    for (const Word word : step) words.emplace_back(Int{word});
  }
  words.resize(Region::max_inputs + 4 * Region::max_steps);
  if (region.resized_input)
    words = ir::joined(ir::joined(ir::joined(words, {1}), region.extents), {*region.resized_input});
  words.resize(Region::word_count);
  return words;
}

}  // namespace ferrule::lir
