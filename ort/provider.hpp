// The execution provider of one session.
#pragma once

#include "context.hpp"

namespace ferrule::ort {

/// Turns what `action` throws into ONNX Runtime's status.
template <class Action>
OrtStatus* status_of(Action action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    const bool is_callers = dynamic_cast<const OptionError*>(&error) || dynamic_cast<const InputError*>(&error);
    return abi::CreateStatus(is_callers ? abi::ErrorCode::invalid_argument : abi::ErrorCode::provider_failure,
                             error.what());
  }
}

struct Provider : abi::Provider {
  explicit Provider(const OrtSessionOptions* session);

  CompileOptions options = CompileOptions::from_env();
  ContextSettings context;
  Names graph_inputs;
};

}  // namespace ferrule::ort
