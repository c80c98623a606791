// The part of XLA's foreign function interface that a custom call needs, at version 0.3, so that building needs no
// JAX. XLA only ever appends to these structs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule::python::xla {

constexpr int major_version = 0;
constexpr int minor_version = 3;

struct Error;
struct Context;
using TypeId = std::int64_t;

enum class Stage : int { instantiate, prepare, initialize, execute };
enum class ErrorCode : int { invalid_argument = 3, internal = 13 };

struct Extension;

/// How every struct begins.
template <class Struct>
struct Header {
  std::size_t struct_size = sizeof(Struct);
  Extension* extension = nullptr;
};

struct Version {
  Header<Version> header;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
  TypeId state_type;
};

/// With one of this type, XLA asks about the handler, and does not call it.
struct Extension {
  static constexpr int metadata_type = 1;

  std::size_t struct_size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct TypeInfo {
  Header<TypeInfo> header;
  void (*destroy)(void* state);
};

struct Buffer {
  Header<Buffer> header;
  int dtype;
  void* data;
};

struct Scalar {
  int dtype;
  const void* value;
};

struct Buffers {
  Header<Buffers> header;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* buffers;
};

struct Attributes {
  Header<Attributes> header;
  std::int64_t count;
  const int* kinds;
  const void* names;
  const void* const* values;
};

struct ErrorArguments {
  Header<ErrorArguments> header;
  const char* message;
  ErrorCode code;
};

struct StateArguments {
  Header<StateArguments> header;
  Context* context;
  Stage stage;
  TypeId* type;
  void* state;
};

template <class Answer>
struct Question {
  Header<Question> header;
  Context* context;
  Answer answer;
};

struct Api {
  Header<Api> header;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorArguments*);
  const void* unused_before_stream[3];
  Error* (*get_stream)(Question<void*>*);
  const void* unused_before_state[2];
  Error* (*set_state)(StateArguments*);
  Error* (*get_state)(StateArguments*);
  const void* unused_before_device[8];
  Error* (*get_device)(Question<std::int32_t>*);
};

struct CallFrame {
  Header<CallFrame> header;
  const Api* api;
  Context* context;
  Stage stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace ferrule::python::xla
