// Reading the zip archives that NumPy's .npz files are.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace ferrule::cli {

/// Each file's contents by its name. Throws `InputError` unless all are whole, and are stored or deflated.
std::map<std::string, std::string> unzip(std::string_view archive);

}  // namespace ferrule::cli
