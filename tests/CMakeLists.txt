find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(ferrule_tests cpp/concurrency_test.cpp cpp/encodings_test.cpp cpp/expressions_test.cpp cpp/graphs_test.cpp
               cpp/session_test.cpp)
target_link_libraries(ferrule_tests PRIVATE ferrule_objects GTest::gtest_main)
target_link_options(ferrule_tests PRIVATE LINKER:--gc-sections)
# Their time goes to the library and to generated code, so optimising the tests would only slow the build.
target_compile_options(ferrule_tests PRIVATE -O0)
gtest_discover_tests(ferrule_tests DISCOVERY_MODE PRE_TEST)

# Nothing of the compiler is linked here, and nothing of the runtime is dropped, so this shows that it stands alone.
add_executable(ferrule_runtime_tests cpp/archive_test.cpp cpp/executor_test.cpp cpp/runtime_test.cpp)
target_link_libraries(ferrule_runtime_tests PRIVATE ferrule_runtime GTest::gtest_main)
target_compile_options(ferrule_runtime_tests PRIVATE -O0)
gtest_discover_tests(ferrule_runtime_tests DISCOVERY_MODE PRE_TEST)

if(FERRULE_SANITIZE MATCHES fuzzer)
  foreach(reader onnx gguf mlir stablehlo text constants)
    add_executable(fuzz_${reader} fuzz/fuzz.cpp)
    target_compile_definitions(fuzz_${reader} PRIVATE READER="${reader}" FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
    target_link_libraries(fuzz_${reader} PRIVATE ferrule_objects)
    target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer -static-libsan LINKER:--gc-sections)
  endforeach()
else()
  # Compiled all the same, so that it is linted and stays whole.
  add_library(fuzz_entry OBJECT fuzz/fuzz.cpp)
  target_compile_definitions(fuzz_entry PRIVATE READER="onnx" FIXTURES="")
  target_link_libraries(fuzz_entry PRIVATE ferrule_objects)
endif()

# `make ort-headers` puts the headers here.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_ep_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session
          HINTS ${PROJECT_SOURCE_DIR}/.venv/onnxruntime/include)
if(ONNXRUNTIME_INCLUDE_DIR)
  add_library(ort_abi_check OBJECT ort_abi.cpp)
  target_include_directories(ort_abi_check SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
endif()
