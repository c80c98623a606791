find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(ferrule_cli bench.cpp call.cpp compile.cpp feeds.cpp inspect.cpp main.cpp npy.cpp opt.cpp print.cpp queries.cpp run.cpp verify.cpp zip.cpp)
set_target_properties(ferrule_cli PROPERTIES OUTPUT_NAME ferrule)
target_link_libraries(ferrule_cli PRIVATE ferrule::ferrule CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json z)
target_precompile_headers(ferrule_cli PRIVATE <filesystem> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp> <ferrule/model.hpp>)
target_compile_definitions(ferrule_cli PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
