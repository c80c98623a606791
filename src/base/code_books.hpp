// The code books of GGUF's IQ formats, which are part of their definition. An entry is a vector of small numbers, with
// the first in its lowest bits.
#pragma once

#include <array>
#include <cstdint>

namespace ferrule::code_books {

// Eight numbers of two bits.
extern const std::array<std::uint16_t, 2048> iq1;
extern const std::array<std::uint16_t, 256> iq2_xxs;
extern const std::array<std::uint16_t, 512> iq2_xs;
extern const std::array<std::uint16_t, 1024> iq2_s;
// Four numbers of three bits.
extern const std::array<std::uint16_t, 256> iq3_xxs;
extern const std::array<std::uint16_t, 512> iq3_s;

}  // namespace ferrule::code_books
