#include "print.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace ferrule::cli {

// Names come from model files, so they need not be valid UTF-8.
void print_json(const Json& value) { fmt::print("{}\n", value.dump(2, ' ', false, Json::error_handler_t::replace)); }

std::string type_text(const Tensor& tensor) {
  return fmt::format("{}[{}]", name_of(tensor.dtype()), fmt::join(tensor.shape(), ", "));
}

}  // namespace ferrule::cli
