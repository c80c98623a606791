// How the commands show their results.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "ferrule/tensor.hpp"

namespace ferrule::cli {

using Json = nlohmann::ordered_json;

void print_json(const Json& value);
/// As in "f32[1, 128]".
std::string type_text(const Tensor& tensor);

}  // namespace ferrule::cli
