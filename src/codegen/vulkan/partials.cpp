#include "codegen/vulkan/partials.hpp"

namespace ferrule::vulkan {

Partials::Partials(KernelShader& shader, Int bytes)
    : shader_(shader),
      bytes_(bytes),
      first_(shader.last_argument(partials_argument) + shader.workgroup * shader.parts * bytes) {}

void Partials::store(const Value& offset, const Values& words) const {
  shader_.store(first_ + (shader_.part * bytes_ + offset), words, 4 * static_cast<int>(words.size()), Sharing::device);
}

void Partials::leave_unless_last() const {
  const Shared earlier = shader_.allocate_shared(1);
  shader_.barrier(Sharing::device);
  shader_.when(shader_.thread == 0, [&] {
    const Value counter = shader_.last_argument(counters_argument) + shader_.workgroup * 4;
    const Value count = shader_.atomic(spirv::Op::AtomicIAdd, counter, DType::u32, {1});
    earlier.store(0, count);
    shader_.when(count == shader_.parts - 1,
                 [&] { shader_.atomic(spirv::Op::AtomicIAdd, counter, DType::u32, {-shader_.parts}); });
  });
  shader_.barrier(Sharing::device);
  shader_.return_if(earlier.load(0) != shader_.parts - 1);
}

Values Partials::load(const Value& part, const Value& offset, int bytes) const {
  return shader_.load_or_zeros(first_ + (part * bytes_ + offset), bytes, part < shader_.parts, Sharing::device);
}

}  // namespace ferrule::vulkan
