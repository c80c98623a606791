// A scatter that adds whole rows, with the same bits in every run.
//
// A workgroup owns some columns of every so-manyth row of the table. It reads all the indices, a chunk at a time, marks
// those that are its own, and adds their rows in order.
#include "codegen/vulkan/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::vulkan {

Schedule schedule_added_rows(const lir::Kernel& kernel, const Settings& settings) {
  constexpr int threads = 128;
  constexpr int word_bits = 32;
  // More would share the rows more finely, but each reads every index.
  constexpr Int wanted_workgroups = 128;
  const int last = kernel.axes() - 1;
  const Int width = *kernel.extents[last].constant();
  const Int parts = (width + threads - 1) / threads;
  const Int owners = std::max<Int>(wanted_workgroups / parts, 1);
  const Exprs leading = part(kernel.extents, 0, last);
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);
  const lir::Store& store = kernel.only_store();
  const DType dtype = kernel.buffers[store.access.buffer];

  KernelShader shader(kernel, settings, threads);
  const Shared marks = shader.allocate_shared(threads / word_bits);
  const Value column = shader.workgroup / owners * threads + shader.thread;
  Body sizes = Body(shader, body).with(kernel.coordinate(last), min(column, width - 1));
  const Value count = convert(sizes.index(sym::product(leading)), DType::i64);
  const auto add_row = [&](const Value& at) {
    Body update = sizes.at_offset(at, leading, 0);
    const Value element = update.address(store.access);
    const Value sum = from_words(shader.load(element, bytes_of(dtype)), dtype) + update.value(store.value);
    shader.store(element, pack({sum}, dtype), bytes_of(dtype));
  };

  shader.loop(0, count, threads, [&](const Value& first) {
    shader.when(shader.thread < threads / word_bits, [&] { marks.store(shader.thread, shader.number(0, DType::u32)); });
    shader.barrier();
    shader.when(first + shader.thread < count, [&] {
      Body update = sizes.at_offset(first + shader.thread, leading, 0);
      const Value row = update.index(sym::floor_div(store.access.offset - kernel.coordinate(last), width));
      const Value is_own = convert(row, DType::u32) % owners == shader.workgroup % owners;
      shader.when(both(is_own, store.condition ? update.value(*store.condition) : 1), [&] {
        marks.update_atomically(spirv::Op::AtomicOr, shader.thread / word_bits,
                                shader.number(1, DType::u32) << shader.thread % word_bits);
      });
    });
    shader.barrier();
    shader.loop(0, threads / word_bits, 1, [&](const Value& word) {
      const Variable left(select(column < width, marks.load(word), 0));
      shader.loop_while([&] { return left.get() != 0; },
                        [&] {
                          add_row(first + word * word_bits + glsl(spirv::Glsl::FindILsb, left.get()));
                          left.set(left.get() & (left.get() - 1));
                        });
    });
    shader.barrier();
  });
  return shader.finish({.name = "added rows", .workgroups = parts * owners});
}

}  // namespace ferrule::vulkan
