find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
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

include(${PROJECT_SOURCE_DIR}/cmake/standalone.cmake)
add_standalone_runtime(ferrule_runtime_parts)

# The layers, in the order of the flow. Each may include only itself and those before it.
set(layers base options sym graph ops interpreter import passes transforms kernel runtime codegen artifact compiler builder loader model reflect nn llm train)
set(later_layers ${layers})
set(sources ${CMAKE_CURRENT_BINARY_DIR}/generated/unused_targets.cpp)
foreach(layer ${layers})
  list(POP_FRONT later_layers)
  list(JOIN later_layers "|" forbidden)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${layer}/*.cpp ${layer}/*.hpp)
  foreach(file ${files})
    file(STRINGS ${file} offences REGEX "^#include \"(${forbidden})/")
    if(offences)
      message(FATAL_ERROR "${file} reaches into a later layer: ${offences}")
    endif()
  endforeach()
  list(APPEND sources ${files})
endforeach()

# The CUDA skeletons are compiled at run time, so the library carries their text.
file(GLOB skeletons CONFIGURE_DEPENDS codegen/cuda/skeletons/*.cuh)
set(skeleton_table "")
foreach(skeleton ${skeletons})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${skeleton})
  get_filename_component(name ${skeleton} NAME)
  file(READ ${skeleton} text)
  string(APPEND skeleton_table "{\"${name}\", R\"skeleton(${text})skeleton\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/skeletons.inc CONTENT "@skeleton_table@" @ONLY)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS reflect/page.html)
file(READ reflect/page.html page)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"" @ONLY)

# The C++ tests link these objects, since the shared library hides everything but the public interface.
add_library(ferrule_objects OBJECT ${sources})
target_include_directories(ferrule_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}
                           PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_include_directories(ferrule_objects SYSTEM PRIVATE ${llvm_include})
target_precompile_headers(ferrule_objects PRIVATE <algorithm> <deque> <filesystem> <functional> <map> <memory> <optional>
                          <set> <span> <unordered_map> <variant> <vector> <fmt/format.h> <fmt/ranges.h>)
set_property(SOURCE reflect/levels.cpp train/checkpoint.cpp PROPERTY COMPILE_DEFINITIONS FERRULE_VERSION="${PROJECT_VERSION}")
target_compile_options(ferrule_objects PRIVATE -ffunction-sections -fdata-sections)
target_link_libraries(ferrule_objects PUBLIC fmt::fmt nlohmann_json::nlohmann_json ${llvm_libraries} z zstd
                      Threads::Threads ${CMAKE_DL_LIBS} INTERFACE ferrule_runtime_parts)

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
