#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace ferrule::runtime {

/// Lends each run a workspace of its own, and keeps it for the next, so that a repeated run allocates nothing.
template <class Workspace>
class Workspaces {
 public:
  class Loan {
   public:
    explicit Loan(Workspaces& home) : home_(home) {
      const std::scoped_lock lock(home.mutex_);
      if (home.idle_.empty()) home.idle_.push_back(std::make_unique<Workspace>());
      workspace_ = std::move(home.idle_.back());
      home.idle_.pop_back();
    }
    ~Loan() {
      const std::scoped_lock lock(home_.mutex_);
      home_.idle_.push_back(std::move(workspace_));
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    Workspace& operator*() const { return *workspace_; }

   private:
    Workspaces& home_;
    std::unique_ptr<Workspace> workspace_;
  };

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> idle_;
};

}  // namespace ferrule::runtime
