# Builds the runtime that NATIVE artifacts carry, for each architecture whose libstdc++ is installed, into a static
# library that defines `runtime_parts`.
function(add_standalone_runtime library sources headers)
  find_program(FERRULE_CLANG NAMES clang++-19 clang++-20 clang++-21 clang++ REQUIRED)
  find_program(FERRULE_LLD NAMES ld.lld-19 ld.lld-20 ld.lld-21 ld.lld REQUIRED)
  find_path(FERRULE_HEADER_ONLY_LIBRARIES xxhash.h REQUIRED)
  list(TRANSFORM headers PREPEND "#include ")
  list(JOIN headers "\n" includes)
  set(header ${CMAKE_CURRENT_BINARY_DIR}/generated/standalone.hpp)
  file(CONFIGURE OUTPUT ${header} CONTENT "@includes@\n" @ONLY)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/generated/standalone.exports)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: inference_*; local: *; };\n")
  set(declarations "")
  set(rows "")
  set(parts "")
  foreach(architecture x86_64 aarch64)
    set(clang ${FERRULE_CLANG} --target=${architecture}-linux-gnu)
    # Linking these statically is what leaves an artifact in need of nothing but libc and libm.
    set(statics "")
    foreach(name libstdc++.a libgcc.a libgcc_eh.a libc_nonshared.a)
      execute_process(COMMAND ${clang} -print-file-name=${name} OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
      list(APPEND statics ${path})
    endforeach()
    list(GET statics 1 libstdcxx)
    if(NOT IS_ABSOLUTE ${libstdcxx} OR NOT architecture IN_LIST FERRULE_ARTIFACT_ARCHITECTURES)
      message(STATUS "NATIVE artifacts for ${architecture} are left out")
      continue()
    endif()

    set(folder ${CMAKE_CURRENT_BINARY_DIR}/standalone-${architecture})
    file(MAKE_DIRECTORY ${folder})
    set(compile ${clang} -std=c++20 -Os -flto -Wno-deprecated-declarations -fPIC -fvisibility=hidden
                -ffile-prefix-map=${PROJECT_SOURCE_DIR}/= -DFMT_HEADER_ONLY "-DFMT_STATIC_THOUSANDS_SEPARATOR=','"
                -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_SOURCE_DIR} -idirafter ${FERRULE_HEADER_ONLY_LIBRARIES}
                -idirafter ${FERRULE_VULKAN_HEADERS})
    add_custom_command(
      OUTPUT ${folder}/common.pch
      COMMAND ${compile} -fpch-instantiate-templates -x c++-header ${header} -MD -MF ${folder}/common.d -o ${folder}/common.pch
      DEPENDS ${header} DEPFILE ${folder}/common.d VERBATIM)
    set(objects "")
    foreach(source ${sources})
      cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
      string(MAKE_C_IDENTIFIER ${name} name)
      add_custom_command(
        OUTPUT ${folder}/${name}.o
        COMMAND ${compile} -include-pch ${folder}/common.pch -MD -MF ${folder}/${name}.d -c ${source} -o ${folder}/${name}.o
        DEPENDS ${source} ${folder}/common.pch DEPFILE ${folder}/${name}.d VERBATIM)
      list(APPEND objects ${folder}/${name}.o)
    endforeach()
    add_custom_command(
      OUTPUT ${folder}/runtime.o ${folder}/libc.so.6 ${folder}/libm.so.6
      # Only a final link optimizes the whole and drops what is unused, so one is made for the object that it leaves.
      COMMAND ${FERRULE_LLD} -shared --version-script ${exports} --lto-obj-path=${folder}/optimized.o ${objects} ${statics}
              -o ${folder}/unused.so
      COMMAND ${FERRULE_LLD} -r ${folder}/optimized.o ${statics} -o ${folder}/runtime.o
      COMMAND ${clang} -c -x c /dev/null -o ${folder}/empty.o
      COMMAND ${FERRULE_LLD} -shared -soname libc.so.6 ${folder}/empty.o -o ${folder}/libc.so.6
      COMMAND ${FERRULE_LLD} -shared -soname libm.so.6 ${folder}/empty.o -o ${folder}/libm.so.6
      DEPENDS ${objects} VERBATIM
      COMMENT "Building the runtime of NATIVE artifacts for ${architecture}")
    foreach(name runtime.o libc.so.6 libm.so.6)
      string(MAKE_C_IDENTIFIER "ferrule_${architecture}_${name}" symbol)
      string(APPEND declarations
             "asm(R\"(.pushsection .rodata; ${symbol}: .incbin \"${folder}/${name}\"; ${symbol}_end: .popsection)\");\n"
             "extern \"C\" __attribute__((visibility(\"hidden\"))) const char ${symbol}[], ${symbol}_end[];\n")
      string(APPEND rows "    {\"${architecture}\", \"${name}\", ${symbol}, ${symbol}_end},\n")
      list(APPEND parts ${folder}/${name})
    endforeach()
  endforeach()
  set(embedding ${CMAKE_CURRENT_BINARY_DIR}/generated/runtime_parts.cpp)
  file(CONFIGURE OUTPUT ${embedding} @ONLY CONTENT "#include \"codegen/cpu/llvm/runtime_parts.hpp\"\n@declarations@\
const std::initializer_list<ferrule::cpu::Part> ferrule::cpu::runtime_parts{\n@rows@};\n")
  set_source_files_properties(${embedding} PROPERTIES OBJECT_DEPENDS "${parts}")
  add_library(${library} STATIC ${embedding})
  target_include_directories(${library} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()
