// Splits one sum among several workgroups, as split-K and flash decoding do, within one dispatch.
//
// Each stores its part in scratch memory, and counts itself. The last to do so adds the parts, always in one order.
#pragma once

#include "codegen/vulkan/body.hpp"

namespace ferrule::vulkan {

class Partials {
 public:
  /// Each part has so many bytes, which are a multiple of 16.
  Partials(KernelShader& shader, Int bytes);

  void store(const Value& offset, const Values& words) const;
  /// The whole workgroup calls it, once it has stored all.
  void leave_unless_last() const;
  /// Zeros for a part past the last.
  Values load(const Value& part, const Value& offset, int bytes) const;

 private:
  KernelShader& shader_;
  const Int bytes_;
  const Value first_;
};

}  // namespace ferrule::vulkan
