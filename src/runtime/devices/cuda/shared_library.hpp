#pragma once

#include <dlfcn.h>

#include "base/check.hpp"

namespace ferrule::cuda {

/// A function found by name at run time, so that one build serves machines with and without CUDA.
template <class Signature>
class Imported;

template <class Result, class... Args>
class Imported<Result(Args...)> {
 public:
  Imported(void* library, const char* name)
      : name(name), function_(reinterpret_cast<Result (*)(Args...)>(dlsym(library, name))) {
    if (!function_)
      fail<DeviceError>("the installed CUDA is too old: it lacks {}. Ferrule needs CUDA 12.3 or newer", name);
  }
  Result operator()(Args... args) const { return function_(args...); }

  const char* const name;

 private:
  Result (*function_)(Args...);
};

}  // namespace ferrule::cuda
