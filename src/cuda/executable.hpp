#pragma once

#include "cuda/tuner.hpp"
#include "runtime/backend.hpp"

namespace ferrule::cuda {

struct LoadedProgram {
  lir::Program program;
  Target target;
  std::vector<LoadedKernel> kernels;
  std::vector<Resource> modules;
  std::vector<Tensor> constants;
  bool uses_graphs = true;
  runtime::LimitsFor limits;
};

std::unique_ptr<runtime::Executable> make_executable(const Gpu& gpu, LoadedProgram loaded, Tuner tuner);

}  // namespace ferrule::cuda
