#include "codegen/vulkan/collectives.hpp"

#include "base/lists.hpp"

namespace ferrule::vulkan {
namespace {

// Of each thread's values, so many words pass through shared memory at once.
constexpr int batch_words = 8;
constexpr Int most_unrolled_parts = 8;

/// Each run of `group` threads has a total for each of its `abreast` rows. Gives those of the whole rows.
Values across_groups(const Values& values, RowThreads row, Int group, const Combine& combine) {
  Shader& shader = *values.front().shader;
  const DType type = values.front().type;
  const int words = words_in(type);
  const int slots = static_cast<int>(shader.threads / group * row.abreast);
  const Int parts = row.threads * row.abreast / group;
  const Shared scratch = shader.scratch(slots * words * static_cast<int>(values.size()));
  const auto partials = [&](std::size_t number) { return scratch.after(static_cast<int>(number) * slots * words); };
  const Value own_row = shader.thread % row.abreast;
  shader.when(shader.thread % group < row.abreast, [&] {
    for (std::size_t i = 0; i < values.size(); ++i)
      partials(i).store((shader.thread / group * row.abreast + own_row) * words, values[i]);
  });
  shader.barrier();
  const Value first = shader.thread / (parts * group) * (parts * row.abreast) + own_row;
  Variables totals;
  for (std::size_t i = 0; i < values.size(); ++i) totals.emplace_back(partials(i).load(first * words, type));
  shader.loop(
      1, parts, 1,
      [&](const Value& part) {
        for (std::size_t i = 0; i < values.size(); ++i)
          totals[i].set(combine(totals[i].get(), partials(i).load((first + part * row.abreast) * words, type)));
      },
      parts <= most_unrolled_parts ? Unrolling::allowed : Unrolling::none);
  shader.barrier();
  return values_of(totals);
}

}  // namespace

Values across_row(Values values, RowThreads row, const Combine& combine) {
  Shader& shader = *values.front().shader;
  const Int span = row.threads * row.abreast;
  const Int group = std::max<Int>(shader.target.subgroup_size, row.abreast);
  for (Int distance = std::min(span, group) / 2; distance >= row.abreast; distance /= 2) {
    for (Value& value : values) value = combine(value, shader.shuffle(value, distance, true));
  }
  if (span <= group) return values;
  Values totals;
  const Int batch = batch_words / words_in(values.front().type);
  for (Int first = 0; first < std::ssize(values); first += batch) {
    const Values some = part(values, first, std::min(first + batch, std::ssize(values)));
    totals = joined(std::move(totals), across_groups(some, row, group, combine));
  }
  return totals;
}

// Hillis and Steele's scan in each subgroup, and then a walk over the subgroups' totals.
Prefix scan_row(const Value& value, Int threads, const Value& nothing, const Combine& combine) {
  if (threads == 1) return {nothing, value};
  Shader& shader = *value.shader;
  const int subgroup_size = shader.target.subgroup_size;
  const Int width = std::min<Int>(threads, subgroup_size);
  const Value place = shader.thread % width;
  const auto from_earlier = [&](const Value& x, Int distance) {
    return shader.shuffle(x, (shader.thread - distance) % subgroup_size, false);
  };
  Value running = value;
  for (Int distance = 1; distance < width; distance *= 2)
    running = select(place >= distance, combine(from_earlier(running, distance), running), running);
  const Value before = select(place == 0, nothing, from_earlier(running, 1));
  if (threads == width) return {before, shader.shuffle(running, shader.thread % subgroup_size | (width - 1), false)};

  const int words = words_in(value.type);
  const Shared totals = shader.scratch(shader.threads / subgroup_size * words);
  const Value subgroup = shader.thread / subgroup_size;
  shader.when(place == width - 1, [&] { totals.store(subgroup * words, running); });
  shader.barrier();
  const Variable total(nothing);
  const Variable earlier(nothing);
  const Value first = shader.thread / threads * (threads / width);
  shader.loop(first, first + threads / width, 1, [&](const Value& other) {
    earlier.set(select(other == subgroup, total.get(), earlier.get()));
    total.set(combine(total.get(), totals.load(other * words, value.type)));
  });
  shader.barrier();
  return {combine(earlier.get(), before), total.get()};
}

}  // namespace ferrule::vulkan
