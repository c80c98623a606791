// The two ends of a stream compaction. A task has one block of flags: it packs them into bits and counts them, or it
// walks the bits that are set, so that the time goes with the result's size and not the mask's.
#include "codegen/cpu/algorithms.hpp"

namespace ferrule::cpu {

using ir::flag_block, ir::flag_word_bits, ir::flag_words;

Schedule schedule_pack_flags(const lir::Kernel& kernel, const Target& target) {
  Function f(target);
  const OperandReader reader(f, kernel, position_axis(kernel), flag_word_bits);
  f.loop(f.begin, f.end, 1, [&](const Operand& block) {
    const Operand to = reader.result(f.mul(block, flag_words + 1));
    const Variable count = f.variable(0);
    f.loop(0, flag_words, 1, [&](const Operand& word) {
      const Operand first = f.add(f.mul(block, flag_block), f.mul(word, flag_word_bits));
      const Operand left = f.sub(reader.size(row_length(kernel)), first);
      const Variable bits = f.variable(0);
      f.when(f.less(0, left), [&] {
        const Operand existing = f.sub(f.binary("shl", 1, f.min(left, flag_word_bits)), 1);
        f.set(bits, f.binary("and", bits_of_lanes(f, reader.read_all({0}, {first}, left).front()), existing));
      });
      f.store(f.convert("trunc", f.get(bits), "i32"), f.address(to, i32, word));
      f.set(count, f.add(f.get(count), f.intrinsic("ctpop", {f.get(bits)})));
    });
    f.store(f.convert("trunc", f.get(count), "i32"), f.address(to, i32, flag_words));
  });
  return {.llvm_ir = f.text(),
          .tasks = sym::floor_div(row_length(kernel), flag_block) + 1,
          .cycles_per_task = flag_words * 2 * cost_of(kernel.body)};
}

Schedule schedule_flag_offsets(const lir::Kernel& kernel, const Target& target) {
  enum Input : std::uint8_t { bits, start };
  // Walking two words at once halves the loops whose end is mispredicted.
  constexpr Int words_at_once = 2;
  Function f(target);
  const OperandReader reader(f, kernel);
  f.loop(f.begin, f.end, 1, [&](const Operand& block) {
    const Variable next = f.variable(reader.read(start, {block, 0}));
    f.loop(0, flag_words, words_at_once, [&](const Operand& word) {
      const auto word_at = [&](const Operand& i) { return f.convert("zext", reader.read(bits, {block, i}), "i64"); };
      const Operand high = f.binary("shl", word_at(f.add(word, 1)), flag_word_bits);
      const Operand first = f.add(f.mul(block, flag_block), f.mul(word, flag_word_bits));
      for_each_bit(f, f.binary("or", word_at(word), high), [&](const Operand& bit) {
        const Operand slot = f.get(next);
        f.when(f.compare("icmp ult", slot, reader.size(algorithm_size(kernel, 0))),
               [&] { f.store(f.add(first, bit), reader.result(slot)); });
        f.set(next, f.add(slot, 1));
      });
    });
  });
  return {.llvm_ir = f.text(), .tasks = kernel.extents.front(), .cycles_per_task = flag_block};
}

}  // namespace ferrule::cpu
