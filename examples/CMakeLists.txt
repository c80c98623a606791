# Part of the main build, or a project of its own, as yours would be:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<a build folder or an install prefix>
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET ferrule::ferrule)
  project(ferrule_examples LANGUAGES CXX)
  find_package(ferrule REQUIRED)
endif()

add_executable(running_mean running_mean.cpp)
target_link_libraries(running_mean PRIVATE ferrule::ferrule)
add_test(NAME example.running_mean COMMAND running_mean)
set_tests_properties(example.running_mean PROPERTIES PASS_REGULAR_EXPRESSION ": 2\n.*: 4\n.*: 4\n")
