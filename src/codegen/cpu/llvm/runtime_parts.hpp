// What every NATIVE artifact is linked with: the runtime's object, and empty libraries that only lend their names to
// its needs. `cmake/standalone.cmake` builds and embeds them.
#pragma once

#include <initializer_list>
#include <string_view>

namespace ferrule::cpu {

struct Part {
  std::string_view architecture;
  const char* name;
  const char* begin;
  const char* end;
};

extern const std::initializer_list<Part> runtime_parts;

}  // namespace ferrule::cpu
