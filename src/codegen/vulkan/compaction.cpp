// The two ends of a stream compaction. A thread has one word of 32 flags, and 32 threads have a block.
#include "codegen/vulkan/algorithm.hpp"

namespace ferrule::vulkan {
namespace {

constexpr Int blocks_per_workgroup = max_threads / ir::flag_words;

Value block_of_thread(const Shader& shader) {
  return convert(shader.workgroup, DType::i64) * blocks_per_workgroup + shader.thread / ir::flag_words;
}

}  // namespace

Schedule schedule_pack_flags(const lir::Kernel& kernel, const Settings& settings) {
  const Expr blocks = sym::floor_div(row_length(kernel), ir::flag_block) + 1;
  AlgorithmShader shader(kernel, settings);
  const Value block = block_of_thread(shader);
  const Value own = shader.thread % ir::flag_words;
  const Value first = block * ir::flag_block + own * ir::flag_word_bits;
  const Variable word(shader.number(0, DType::u32));
  shader.loop(first, min(first + ir::flag_word_bits, shader.row_length()), 1, [&](const Value& position) {
    word.set(word.get() | convert(shader.operand(0, {position}), DType::u32) << (position - first));
  });
  const Value count = across_row(bit_count(word.get()), {ir::flag_words}, sum_of);
  shader.when(block < shader.size(blocks), [&] {
    const Value start = block * (ir::flag_words + 1);
    shader.set_result(start + own, {word.get()});
    shader.when(own == 0, [&] { shader.set_result(start + ir::flag_words, {count}); });
  });
  return shader.finish({.name = "pack flags", .workgroups = sym::ceil_div(blocks, blocks_per_workgroup)});
}

Schedule schedule_flag_offsets(const lir::Kernel& kernel, const Settings& settings) {
  const Expr blocks = kernel.extents.front();
  AlgorithmShader shader(kernel, settings);
  const Value block = min(block_of_thread(shader), shader.size(blocks - 1));
  const Value own = shader.thread % ir::flag_words;
  const Variable left(select(block == block_of_thread(shader), shader.operand(0, {block, own}), 0));
  const Prefix prefix = scan_row(bit_count(left.get()), ir::flag_words, shader.number(0, DType::u32), sum_of);
  const Variable slot(max(shader.operand(1, {block, 0}), 0) + prefix.before);
  const Value length = shader.size(algorithm_size(kernel, 0));
  shader.loop_while([&] { return (left.get() != 0) & (slot.get() < length); },
                    [&] {
                      const Value bit = glsl(spirv::Glsl::FindILsb, left.get());
                      shader.set_result(slot.get(), {block * ir::flag_block + own * ir::flag_word_bits + bit});
                      slot.set(slot.get() + 1);
                      left.set(left.get() & (left.get() - 1));
                    });
  return shader.finish({.name = "flag offsets", .workgroups = sym::ceil_div(blocks, blocks_per_workgroup)});
}

}  // namespace ferrule::vulkan
