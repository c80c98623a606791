#include "base/check.hpp"

namespace ferrule {

void internal_error(std::string_view what, const char* file, int line) {
  const std::string_view path = file;
  fail<Error>("internal error: {} ({}:{}). Please report it.", what, path.substr(path.rfind('/') + 1), line);
}

}  // namespace ferrule
