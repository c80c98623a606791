// What the threads of a workgroup do together: by shuffles within a subgroup of any size, and through shared memory
// beyond it. Every thread must take part.
#pragma once

#include "codegen/vulkan/scalars.hpp"

namespace ferrule::vulkan {

/// `threads` threads share a row, and the threads of `abreast` neighbouring rows take turns. Both are powers of two.
struct RowThreads {
  Int threads;
  Int abreast = 1;
};

/// Combines each of some values, which have one type, over the threads of a row. All of them get the results.
Values across_row(Values values, RowThreads row, const Combine& combine);
inline Value across_row(const Value& value, RowThreads row, const Combine& combine) {
  return across_row(Values{value}, row, combine).front();
}

struct Prefix {
  Value before;  ///< Of the earlier threads of the row, or `nothing` in the first.
  Value total;   ///< Of the whole row.
};
Prefix scan_row(const Value& value, Int threads, const Value& nothing, const Combine& combine);

inline Value sum_of(const Value& a, const Value& b) { return a + b; }

}  // namespace ferrule::vulkan
