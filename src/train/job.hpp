// Sums between the processes of a job: through Open MPI on the host, and through NCCL between GPUs. Both are loaded by
// name, so nothing else needs them.
#pragma once

#include <map>
#include <memory>

#include "base/number.hpp"

namespace ferrule::train::detail {

class Job {
 public:
  /// It lives until the process ends.
  static Job& join(double timeout_seconds);
  ~Job();

  /// What a process is doing when it meets the others.
  enum class Occasion : std::uint8_t { start, step, update, evaluation, vote, save, exit };
  /// Sums the values. Throws `TrainingError` in every process if any has come for something else, where MPI would hang.
  std::vector<double> meet(Occasion occasion, std::vector<double> values = {});
  /// Sums a flat tensor in place, a bucket at a time. Like `broadcast`, it must follow a meeting.
  void sum(const Tensor& slab);
  /// From rank 0, on the host.
  void broadcast(const Tensor& slab);

  int rank = 0;
  int size = 1;
  int local_rank = 0;

 private:
  struct Mpi;
  struct Nccl;
  Job();
  void wait(void* request);
  Nccl& nccl_for(int gpu);

  std::unique_ptr<Mpi> mpi_;
  std::map<int, std::unique_ptr<Nccl>> nccl_;
  double timeout_seconds_ = 0;
  bool owns_mpi_ = false;
  bool is_broken_ = false;
  int process_ = 0;
};

}  // namespace ferrule::train::detail
