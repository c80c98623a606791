#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

/// For a name that is not among `known`: "Did you mean 'x'? The options are: x, y", with `plural` for "options".
std::string suggestion(std::string_view name, const std::vector<std::string>& known, std::string_view plural);

std::string lower_case(std::string_view text);

}  // namespace ferrule
