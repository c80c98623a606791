find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(ferrule_tests cpp/encodings_test.cpp cpp/expressions_test.cpp cpp/graphs_test.cpp cpp/runtime_test.cpp)
target_link_libraries(ferrule_tests PRIVATE ferrule_objects GTest::gtest_main)
target_link_options(ferrule_tests PRIVATE LINKER:--gc-sections)
# Their time goes to the library and to generated code, so optimising the tests would only slow the build.
target_compile_options(ferrule_tests PRIVATE -O0)
gtest_discover_tests(ferrule_tests DISCOVERY_MODE PRE_TEST)
