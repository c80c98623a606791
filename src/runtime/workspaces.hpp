#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace ferrule::runtime {

/// Lends each run a workspace of its own, and keeps it for the next, so that a repeated run allocates nothing.
/// A workspace only grows. So a large one is dropped once many runs in a row have used little of it, or none.
template <class Workspace>
class Workspaces {
  static constexpr std::int64_t large_bytes = 4 << 20;
  static constexpr std::int64_t wasteful_ratio = 4;
  static constexpr std::int64_t patience = 100;

  struct Entry {
    Workspace workspace;
    std::int64_t most_bytes = 0;
    std::int64_t last_needed = 0;  ///< The number of the last run that it was not too large for.
  };

 public:
  class Loan {
   public:
    explicit Loan(Workspaces& home) : home_(home) {
      const std::scoped_lock lock(home.mutex_);
      if (home.idle_.empty()) home.idle_.push_back(std::make_unique<Entry>());
      entry_ = std::move(home.idle_.back());
      home.idle_.pop_back();
      run_ = ++home.runs_;
    }
    ~Loan() {
      std::unique_ptr<Entry> dropped;  // Freed after the lock is released.
      const std::scoped_lock lock(home_.mutex_);
      home_.idle_.push_back(std::move(entry_));
      for (auto entry = home_.idle_.begin(); entry != home_.idle_.end(); ++entry) {
        if ((*entry)->most_bytes < large_bytes || run_ - (*entry)->last_needed < patience) continue;
        dropped = std::move(*entry);
        home_.idle_.erase(entry);
        break;
      }
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    Workspace& operator*() const { return entry_->workspace; }
    /// Says how much memory this run needs.
    void note_need(std::int64_t bytes) const {
      entry_->most_bytes = std::max(entry_->most_bytes, bytes);
      if (bytes >= entry_->most_bytes / wasteful_ratio) entry_->last_needed = run_;
    }

   private:
    Workspaces& home_;
    std::unique_ptr<Entry> entry_;
    std::int64_t run_;
  };

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Entry>> idle_;
  std::int64_t runs_ = 0;
};

}  // namespace ferrule::runtime
