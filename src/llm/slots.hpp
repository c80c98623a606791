// The slots of one pool. Each is free, or held by sequences, or idle: a prefix keeps it until its room is needed.
#pragma once

#include <list>

#include "llm/capacity.hpp"

namespace ferrule::llm {

struct Prefix;

class Slots {
 public:
  explicit Slots(Int count) : slots_(count) {
    for (Int slot = count - 1; slot >= reserved_slots; --slot) free_.push_back(slot);
  }

  Int size() const { return std::max<Int>(std::ssize(slots_) - reserved_slots, 0); }
  Int available() const { return std::ssize(free_) + std::ssize(idle_); }
  /// The prefix that must give up its slot before another can be taken. Null if one is free.
  Prefix* next_to_evict() const { return free_.empty() ? slots_[idle_.front()].prefix : nullptr; }
  Prefix* prefix_of(Int slot) const { return slots_[slot].prefix; }

  /// Of those that are free, the one that was used last, since memory that is never touched costs nothing.
  Int take() {
    const Int slot = free_.back();
    free_.pop_back();
    slots_[slot].holders = 1;
    return slot;
  }

  // These do nothing for the null slot.
  void hold(Int slot) {
    if (slot != null_slot && slots_[slot].holders++ == 0) idle_.erase(slots_[slot].place);
  }
  void drop(Int slot) {
    if (slot == null_slot || --slots_[slot].holders > 0) return;
    if (slots_[slot].prefix == nullptr) return free_.push_back(slot);
    slots_[slot].place = idle_.insert(idle_.end(), slot);
  }
  void keep_for(Int slot, Prefix* prefix) {
    if (slot == null_slot) return;
    hold(slot);
    slots_[slot].prefix = prefix;
    drop(slot);
  }

 private:
  struct Slot {
    Int holders = 0;
    Prefix* prefix = nullptr;
    std::list<Int>::iterator place;  ///< If it is idle.
  };
  std::vector<Slot> slots_;
  Ints free_;
  std::list<Int> idle_;  ///< The one that has been so longest comes first.
};

}  // namespace ferrule::llm
