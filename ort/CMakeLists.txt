# The execution provider needs only ONNX Runtime's headers: the process that loads it supplies the functions.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_ep_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session
          HINTS ${PROJECT_SOURCE_DIR}/.venv/onnxruntime/include)
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(WARNING "The ONNX Runtime plugin is left out, since the headers of ONNX Runtime 1.24 or newer were not found. "
                  "Set ONNXRUNTIME_INCLUDE_DIR to the folder that holds onnxruntime_ep_c_api.h")
  return()
endif()

add_library(ferrule_ort MODULE context.cpp factory.cpp part.cpp partition.cpp provider.cpp serialize.cpp)
target_include_directories(ferrule_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_include_directories(ferrule_ort PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(ferrule_ort PRIVATE ORT_API_MANUAL_INIT FERRULE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferrule_ort PRIVATE ferrule::ferrule)
# ONNX Runtime unloads a plugin that is unregistered, and the pool's threads outlive it.
target_link_options(ferrule_ort PRIVATE LINKER:-z,nodelete)
set_target_properties(ferrule_ort PROPERTIES UNITY_BUILD ON INSTALL_RPATH $ORIGIN)
install(TARGETS ferrule_ort LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
