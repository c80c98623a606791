// The devices of this machine.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ferrule/export.hpp"

namespace ferrule {

struct DeviceInfo {
  std::string device;  ///< As the option has it, such as "vulkan:0". Only "vulkan" if there is none of that kind.
  std::string name;
  std::string target;  ///< What the option `target` means by "host" for it.
  std::size_t free_bytes = 0;
  std::string obstacle;  ///< Why it cannot be used. Empty if it can.
};

FERRULE_API std::vector<DeviceInfo> devices();

}  // namespace ferrule
