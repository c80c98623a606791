// Strings are dictionary-encoded: a tensor of them is a tensor of i64 codes, which can be moved, compared and looked
// up. A string of the model has its place in the model's sorted list as its code. The caller gives any other a later
// one.
#pragma once

#include "import/onnx/proto.hpp"

namespace ferrule::onnx {

/// What the ops that give strings give by default.
constexpr Text unused_label = "_Unused";

class Strings {
 public:
  explicit Strings(const ModelProto& model);

  Int code_of(Text string) const;
  const std::vector<Text>& all() const { return sorted_; }

 private:
  std::vector<Text> sorted_;
};

/// Throws the `ModelError` for a node that would have to read or make the characters of a string.
[[noreturn]] void refuse_text();

}  // namespace ferrule::onnx
