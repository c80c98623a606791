#pragma once

#include <stdexcept>

#include "ferrule/export.hpp"

namespace ferrule {

/// The base of every error. Thrown as itself, it reports a fault in Ferrule.
class FERRULE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The model cannot be read or compiled.
class FERRULE_API ModelError : public Error {
 public:
  using Error::Error;
};

/// An option is unknown, has a bad value, or cannot be honoured on the chosen device.
class FERRULE_API OptionError : public Error {
 public:
  using Error::Error;
};

/// The inputs of a run do not fit the model.
class FERRULE_API InputError : public Error {
 public:
  using Error::Error;
};

/// An artifact, its constants file or a checkpoint cannot be written or read.
class FERRULE_API ArtifactError : public Error {
 public:
  using Error::Error;
};

/// Training cannot go on: the loss is not finite, or the processes of a job are out of step.
class FERRULE_API TrainingError : public Error {
 public:
  using Error::Error;
};

/// The device is missing, out of memory, or failed.
class FERRULE_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace ferrule
