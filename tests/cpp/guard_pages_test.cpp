#include "runtime/guard_pages.hpp"

#include <gtest/gtest.h>

namespace ferrule::runtime {
namespace {

void read_element(Int position) {
  const std::vector<float> buffer(5);
  std::vector<Bytes> blocks;
  rehearse(guarded_host(), blocks, {reinterpret_cast<Int>(buffer.data())}, {5 * sizeof(float)},
           [&](const Ints& arguments) { EXPECT_EQ(+reinterpret_cast<volatile float*>(arguments[0])[position], 0); });
}

TEST(GuardPagesDeathTest, AReadOneElementPastEitherEndFaults) {
  read_element(0);
  read_element(4);
  EXPECT_DEATH(read_element(-1), "");
  EXPECT_DEATH(read_element(5), "");
}

}  // namespace
}  // namespace ferrule::runtime
