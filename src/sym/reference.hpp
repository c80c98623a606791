// Counted pointers to interned objects. The table that owns those frees the ones that nothing refers to, now and then.
#pragma once

#include <atomic>
#include <utility>

namespace ferrule::sym {

/// A note on an interned object, which any thread may change. A copy of the object starts with 0.
struct Counter {
  Counter() = default;
  Counter(const Counter& /*other*/) {}
  Counter& operator=(const Counter&) = delete;

  mutable std::atomic<int> value = 0;
};

/// `T` has a `Counter` named `references`. A plain pointer is good only while some `Ref` holds the same object.
template <class T>
class Ref {
 public:
  Ref(const T* target) : target_(target) { target_->references.value.fetch_add(1, std::memory_order_relaxed); }
  Ref(const Ref& other) : Ref(other.target_) {}
  Ref& operator=(const Ref& other) {
    Ref kept(other);
    std::swap(target_, kept.target_);
    return *this;
  }
  ~Ref() { target_->references.value.fetch_sub(1, std::memory_order_release); }

  operator const T*() const { return target_; }
  const T* operator->() const { return target_; }

 private:
  const T* target_;
};

}  // namespace ferrule::sym
