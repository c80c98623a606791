# It needs nothing of ONNX Runtime to be built: see abi.hpp.
add_library(ferrule_ort MODULE api.cpp context.cpp factory.cpp part.cpp partition.cpp provider.cpp serialize.cpp)
target_include_directories(ferrule_ort PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(ferrule_ort PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferrule_ort PRIVATE ferrule::ferrule)
# ONNX Runtime unloads a plugin that is unregistered, and the pool's threads outlive it.
target_link_options(ferrule_ort PRIVATE LINKER:-z,nodelete)
set_target_properties(ferrule_ort PROPERTIES UNITY_BUILD ON INSTALL_RPATH $ORIGIN)
install(TARGETS ferrule_ort LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
