#pragma once

#include <cstdint>
#include <vector>

namespace ferrule {

/// `list[begin:end]`
template <class T>
std::vector<T> part(const std::vector<T>& list, std::int64_t begin, std::int64_t end) {
  return {list.begin() + begin, list.begin() + end};
}

template <class T>
std::vector<T> joined(std::vector<T> head, const std::vector<T>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

/// A visitor for `std::visit`, from a lambda for each alternative.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace ferrule
