# Names every missing package at once, since `pip install` shows little of a failed build.
set(missing "")
foreach(need
    "llvm-19-dev=llvm/IR/Module.h" "liblld-19-dev=lld/Common/Driver.h" "libpolly-19-dev=polly/RegisterPasses.h"
    "libcli11-dev=CLI/CLI.hpp" "libfmt-dev=fmt/format.h" "libprotozero-dev=protozero/pbf_reader.hpp"
    "libxxhash-dev=xxhash.h" "libzstd-dev=zstd.h" "nlohmann-json3-dev=nlohmann/json.hpp" "zlib1g-dev=zlib.h")
  string(REPLACE "=" ";" need ${need})
  list(POP_FRONT need package header)
  unset(found)
  find_path(found ${header} PATHS /usr/lib/llvm-19/include /usr/lib/llvm-20/include /usr/lib/llvm-21/include NO_CACHE)
  if(NOT found)
    string(APPEND missing " ${package}")
  endif()
endforeach()
if(missing)
  message(FATAL_ERROR "Building Ferrule needs more packages. On Debian or Ubuntu:\n  apt-get install${missing}")
endif()
