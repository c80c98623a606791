#include "train/job.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "ferrule/train.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::train::detail {
namespace {

// Large enough to run at the network's speed, and small enough for one bucket to travel while another is summed.
constexpr std::size_t bucket_bytes = std::size_t{16} << 20;
constexpr std::array occasion_names{"starting a trainer",
                                    "running a micro-batch",
                                    "updating the weights",
                                    "ending an evaluation",
                                    "between steps",
                                    "saving",
                                    "exiting"};

using Handle = void*;

class Library {
 public:
  Library(const char* name, const char* advice) : handle_(dlopen(name, RTLD_NOW | RTLD_GLOBAL)) {
    if (!handle_) fail<TrainingError>("{}. {}", dlerror(), advice);
  }

  /// Both libraries give 0 for success.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...))
      fail<TrainingError>("{} failed with code {}", name, status);
  }
  Handle find(const char* name) const {
    const Handle found = dlsym(handle_, name);
    if (!found) fail<TrainingError>("{}", dlerror());
    return found;
  }

 private:
  Handle handle_;
};

void for_each_bucket(const Tensor& slab, const std::function<void(void* data, std::size_t elements)>& visit) {
  for (std::size_t start = 0; start < slab.bytes(); start += bucket_bytes)
    visit(static_cast<std::byte*>(slab.data()) + start,
          std::min(bucket_bytes, slab.bytes() - start) / size_of(slab.dtype()));
}

}  // namespace

struct Job::Mpi : Library {
  Mpi() : Library("libmpi.so.40", "Training in several processes needs Open MPI, such as Debian's openmpi-bin") {}

  Handle type_for(DType dtype) const {
    return find(dtype == DType::f64 ? "ompi_mpi_double" : dtype == DType::f32 ? "ompi_mpi_float" : "ompi_mpi_byte");
  }

  const Handle world = find("ompi_mpi_comm_world");
};

struct Job::Nccl : Library {
  Nccl() : Library("libnccl.so.2", "Training on several GPUs needs NCCL") {}

  struct Id {
    std::array<char, 128> bytes;
  };
  Handle communicator = nullptr;
};

Job::Job() : mpi_(std::make_unique<Mpi>()), process_(getpid()) {
  constexpr int one_thread_at_a_time = 2;
  constexpr int sharing_memory = 0;
  int is_started = 0;
  mpi_->call("MPI_Initialized", &is_started);
  owns_mpi_ = is_started == 0;
  if (int granted = 0; owns_mpi_) mpi_->call("MPI_Init_thread", Handle{}, Handle{}, one_thread_at_a_time, &granted);
  mpi_->call("MPI_Comm_rank", mpi_->world, &rank);
  mpi_->call("MPI_Comm_size", mpi_->world, &size);
  Handle machine = nullptr;
  mpi_->call("MPI_Comm_split_type", mpi_->world, sharing_memory, rank, mpi_->find("ompi_mpi_info_null"), &machine);
  mpi_->call("MPI_Comm_rank", machine, &local_rank);
}

Job::~Job() = default;

Job& Job::join(double timeout_seconds) {
  static Job& job = *new Job;
  // Handlers run in reverse, so this one precedes any that MPI has.
  static const int registered = std::atexit([] {
    if (!job.owns_mpi_ || getpid() != job.process_) return;
    try {
      if (!job.is_broken_) job.meet(Occasion::exit);
    } catch (const TrainingError& error) {
      fmt::print(stderr, "error: {}\n", error.what());
    }
    job.mpi_->call("MPI_Finalize");
  });
  ensure(registered == 0, "no exit handler can be added");
  job.timeout_seconds_ = timeout_seconds;
  return job;
}

void Job::wait(Handle request) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  for (int is_done = 0; mpi_->call("MPI_Test", &request, &is_done, Handle{}), is_done == 0;) {
    const double waited = duration<double>(steady_clock::now() - start).count();
    if (waited > 1) std::this_thread::sleep_for(100us);
    if (waited < timeout_seconds_) continue;
    fmt::print(stderr, "error: rank {} has waited {} s for the others, and ends the job\n", rank, timeout_seconds_);
    mpi_->call("MPI_Abort", mpi_->world, 1);
  }
}

std::vector<double> Job::meet(Occasion occasion, std::vector<double> values) {
  if (is_broken_) fail<TrainingError>("the processes of the job are out of step");
  std::array<double, occasion_names.size()> present{};
  present.at(static_cast<std::size_t>(occasion)) = 1;
  sum({DType::f64, {std::ssize(present)}, present.data()});
  if (present.at(static_cast<std::size_t>(occasion)) != size) {
    is_broken_ = true;
    Names doings;
    for (std::size_t i = 0; i < present.size(); ++i) {
      if (present[i] > 0) doings.push_back(fmt::format("{} {}", present[i], occasion_names[i]));
    }
    fail<TrainingError>(
        "the processes of the job are out of step: {}. Each needs the same number of batches, and none may fail",
        fmt::join(doings, ", "));
  }
  sum({DType::f64, {std::ssize(values)}, values.data()});
  return values;
}

Job::Nccl& Job::nccl_for(int gpu) {
  std::unique_ptr<Nccl>& nccl = nccl_[gpu];
  if (nccl) return *nccl;
  auto fresh = std::make_unique<Nccl>();
  Nccl::Id id{};
  if (rank == 0) fresh->call("ncclGetUniqueId", &id);
  broadcast({DType::u8, {sizeof id}, &id});
  fresh->call("ncclCommInitRank", &fresh->communicator, size, id, rank);
  return *(nccl = std::move(fresh));
}

void Job::sum(const Tensor& slab) {
  if (slab.device() != Device() && slab.device().kind != Device::Kind::cuda) {
    const Tensor on_host = runtime::on_host(slab);
    sum(on_host);
    return runtime::copy_elements(on_host, slab);
  }
  if (slab.device() != Device()) {
    constexpr int nccl_sum = 0, nccl_f32 = 7, nccl_f64 = 8;
    const runtime::Driver::Use use(runtime::driver_for(slab.device()));
    const Nccl& nccl = nccl_for(slab.device().index);
    return for_each_bucket(slab, [&](void* data, std::size_t elements) {
      nccl.call("ncclAllReduce", data, data, elements, slab.dtype() == DType::f64 ? nccl_f64 : nccl_f32, nccl_sum,
                nccl.communicator, Handle{});
    });
  }
  const auto in_place = std::bit_cast<Handle>(std::uintptr_t{1});
  std::vector<Handle> requests;
  for_each_bucket(slab, [&](void* data, std::size_t elements) {
    mpi_->call("MPI_Iallreduce", in_place, data, static_cast<int>(elements), mpi_->type_for(slab.dtype()),
               mpi_->find("ompi_mpi_op_sum"), mpi_->world, &requests.emplace_back());
  });
  for (const Handle request : requests) wait(request);
}

void Job::broadcast(const Tensor& slab) {
  for_each_bucket(slab, [&](void* data, std::size_t elements) {
    Handle request = nullptr;
    mpi_->call("MPI_Ibcast", data, static_cast<int>(elements), mpi_->type_for(slab.dtype()), 0, mpi_->world, &request);
    wait(request);
  });
}

}  // namespace ferrule::train::detail

namespace ferrule::train {

Job Job::join(double timeout_seconds) {
  if (!(timeout_seconds > 0)) fail<OptionError>("a job's timeout must be positive, not {}", timeout_seconds);
  return Job(detail::Job::join(timeout_seconds));
}

int Job::rank() const { return job_->rank; }
int Job::size() const { return job_->size; }
int Job::local_rank() const { return job_->local_rank; }
bool Job::any(bool value) const { return job_->meet(detail::Job::Occasion::vote, {value ? 1.0 : 0.0}).front() > 0; }

}  // namespace ferrule::train
