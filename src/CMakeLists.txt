find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
# Only the headers: the loader is opened at run time.
find_path(FERRULE_VULKAN_HEADERS vulkan/vulkan_core.h REQUIRED)
find_program(LLVM_CONFIG NAMES llvm-config-19 llvm-config-20 llvm-config-21 llvm-config REQUIRED)

function(ask_llvm result)
  execute_process(COMMAND ${LLVM_CONFIG} ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()
ask_llvm(llvm_include --includedir)
ask_llvm(llvm_libraries --link-static --libfiles executionengine runtimedyld asmparser scalaropts instcombine x86
         aarch64 linker lto option debuginfodwarf)
separate_arguments(llvm_libraries)
ask_llvm(llvm_folder --libdir)
list(PREPEND llvm_libraries ${llvm_folder}/liblldELF.a ${llvm_folder}/liblldCommon.a)

# LLD registers every target that LLVM has. Empty functions keep those that Ferrule never uses out of the library.
ask_llvm(unused_targets --targets-built)
separate_arguments(unused_targets)
list(REMOVE_ITEM unused_targets X86 AArch64)
set(empty_functions "")
foreach(target ${unused_targets})
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    string(APPEND empty_functions "extern \"C\" void LLVMInitialize${target}${part}() {}\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT generated/unused_targets.cpp CONTENT "@empty_functions@" @ONLY)

# The runtime is a library of its own. It links with nothing of the compiler, and a NATIVE artifact carries it whole.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS sym/*.cpp runtime/*.cpp)
foreach(name check interrupt memory number spelling tensor)
  list(APPEND runtime_sources ${CMAKE_CURRENT_SOURCE_DIR}/base/${name}.cpp)
endforeach()
set(common_headers <algorithm> <deque> <filesystem> <functional> <map> <memory> <optional> <set> <span> <unordered_map>
                   <variant> <vector> <fmt/format.h> <fmt/ranges.h> <base/check.hpp> <sym/sizes.hpp>)
add_library(ferrule_runtime OBJECT ${runtime_sources})
target_include_directories(ferrule_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(ferrule_runtime SYSTEM PUBLIC ${FERRULE_VULKAN_HEADERS})
target_precompile_headers(ferrule_runtime PRIVATE ${common_headers})
target_compile_options(ferrule_runtime PRIVATE -ffunction-sections -fdata-sections)
target_link_libraries(ferrule_runtime PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})

include(${PROJECT_SOURCE_DIR}/cmake/standalone.cmake)
add_standalone_runtime(ferrule_runtime_parts "${runtime_sources};${CMAKE_CURRENT_SOURCE_DIR}/runtime/standalone.cc"
                       "${common_headers}")

# The layers, in the order of the flow. Each may include only itself and those before it.
set(layers base sym runtime options graph ops interpreter import passes transforms kernel codegen artifact compiler
           builder loader model reflect nn llm train)
set(later_layers ${layers})
set(sources ${CMAKE_CURRENT_BINARY_DIR}/generated/unused_targets.cpp)
foreach(layer ${layers})
  list(POP_FRONT later_layers)
  list(JOIN later_layers "|" forbidden)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${layer}/*.cpp ${layer}/*.hpp ${layer}/*.cc)
  foreach(file ${files})
    file(STRINGS ${file} offences REGEX "^#include \"(${forbidden})/")
    if(offences)
      message(FATAL_ERROR "${file} reaches into a later layer: ${offences}")
    endif()
  endforeach()
  list(APPEND sources ${files})
endforeach()
list(REMOVE_ITEM sources ${runtime_sources} ${CMAKE_CURRENT_SOURCE_DIR}/runtime/standalone.cc)

# The skeletons of GPU kernels are compiled at run time, so the library carries their text.
file(GLOB skeletons CONFIGURE_DEPENDS codegen/*/skeletons/*)
set(skeleton_table "")
foreach(skeleton ${skeletons})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${skeleton})
  get_filename_component(name ${skeleton} NAME)
  file(READ ${skeleton} text)
  string(APPEND skeleton_table "{\"${name}\", R\"skeleton(${text})skeleton\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/skeletons.inc CONTENT "@skeleton_table@" @ONLY)

foreach(file reflect/page.html llm/families.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  get_filename_component(name ${file} NAME_WE)
  file(READ ${file} text)
  file(CONFIGURE OUTPUT generated/${name}.inc CONTENT "R\"text(@text@)text\"" @ONLY)
endforeach()

# The C++ tests link these objects, since the shared library hides everything but the public interface.
add_library(ferrule_objects OBJECT ${sources})
target_include_directories(ferrule_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_include_directories(ferrule_objects SYSTEM PRIVATE ${llvm_include})
# Three files in four include the primitives, which take a second to parse, for the compiler and again for clang-tidy.
target_precompile_headers(ferrule_objects PRIVATE ${common_headers} <ops/primitives.hpp>)
set_property(SOURCE reflect/levels.cpp train/checkpoint.cpp PROPERTY COMPILE_DEFINITIONS FERRULE_VERSION="${PROJECT_VERSION}")
target_compile_options(ferrule_objects PRIVATE -ffunction-sections -fdata-sections)
target_link_libraries(ferrule_objects PUBLIC ferrule_runtime nlohmann_json::nlohmann_json ${llvm_libraries} z zstd
                      INTERFACE $<TARGET_OBJECTS:ferrule_runtime> ferrule_runtime_parts)

add_library(ferrule SHARED)
add_library(ferrule::ferrule ALIAS ferrule)
target_link_libraries(ferrule PRIVATE $<BUILD_INTERFACE:ferrule_objects>)
target_include_directories(ferrule PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(ferrule PUBLIC cxx_std_20)
# Triton and Numba load their own LLVM, so ours must not be visible.
target_link_options(ferrule PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:--as-needed)
if(NOT FERRULE_SANITIZE)
  target_link_options(ferrule PRIVATE LINKER:-z,defs)
endif()
