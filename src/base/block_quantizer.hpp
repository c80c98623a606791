// Rounds weights to a block format.
#pragma once

#include "base/block_format.hpp"

namespace ferrule {

/// Whether a format's codes are integers that ascend.
bool can_quantize_to(const BlockFormat& format);
/// The block that comes closest to `format.size` finite weights. Its sub-scales use their whole byte, as a packed
/// layout allows and a file does not.
Block quantize_block(const BlockFormat& format, const float* weights);

}  // namespace ferrule
