# Part of the main build, or a project of its own against a library that is already built:
#   cmake -S python -B build-python -DCMAKE_PREFIX_PATH=<a build folder or an install prefix>
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET ferrule::ferrule)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
  project(ferrule_python LANGUAGES CXX)
  find_package(ferrule REQUIRED)
endif()

set(Python_ROOT_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../.venv CACHE PATH "Where to look for Python first")
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB native_sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${native_sources})
target_link_libraries(_native PRIVATE ferrule::ferrule Python::NumPy)

# The build folder holds a whole package. Its sources are relative links, so that an edit needs no rebuild
# and the checkout can move.
set(package ${CMAKE_CURRENT_BINARY_DIR}/ferrule)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
file(MAKE_DIRECTORY ${package}/bin)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ferrule
  ferrule/*.py ferrule/*.pyi ferrule/py.typed)
# A source that has moved leaves no link behind.
file(GLOB_RECURSE old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/py.typed ${old_links})
foreach(source ${sources})
  get_filename_component(folder ${package}/${source} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(RELATIVE_PATH target ${folder} ${CMAKE_CURRENT_SOURCE_DIR}/ferrule/${source})
  file(CREATE_LINK ${target} ${package}/${source} SYMBOLIC)
endforeach()
# What an installed package tells PyTorch.
file(WRITE ${package}-0.dist-info/METADATA "Metadata-Version: 2.1\nName: ferrule\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${package}-0.dist-info/entry_points.txt "[torch_dynamo_backends]\nferrule = ferrule._torch.backend:backend\n")
if(TARGET ferrule_ort)
  file(MAKE_DIRECTORY ${package}/lib)
  file(CREATE_LINK ../../../ort/libferrule_ort.so ${package}/lib/libferrule_ort.so SYMBOLIC)
endif()
if(TARGET ferrule_cli)
  file(CREATE_LINK ../../../tools/ferrule ${package}/bin/ferrule SYMBOLIC)
endif()

# In a wheel the install prefix is the package's folder.
if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION .)
  # Unlike zlib and zstd, it is not on every machine.
  find_package(fmt REQUIRED)
  get_target_property(fmt_file fmt::fmt LOCATION)
  get_target_property(fmt_type fmt::fmt TYPE)
  if(fmt_type STREQUAL SHARED_LIBRARY)
    file(REAL_PATH ${fmt_file} fmt_file)
    install(FILES ${fmt_file} DESTINATION lib RENAME libfmt.so.${fmt_VERSION_MAJOR})
    set_target_properties(ferrule PROPERTIES INSTALL_RPATH $ORIGIN)
  endif()
endif()
