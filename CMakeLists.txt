cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(ingot VERSION ${version} LANGUAGES CXX)

option(INGOT_PYTHON "Build the Python module" ON)
option(INGOT_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(INGOT_EXAMPLES "Build the C++ examples" OFF)
option(INGOT_FUZZ "Build the fuzzers, which need Clang, INGOT_TESTS and INGOT_SANITIZE" OFF)
option(INGOT_PRECOMPILE "Precompile the standard headers, and do without ccache: quicker for a first build" OFF)
option(INGOT_UNITY "Compile each folder as one file: quicker still, and meant for the sanitizers" OFF)
set(INGOT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections LINKER:--as-needed)
if(INGOT_SANITIZE)
  add_compile_options(-fsanitize=${INGOT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${INGOT_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Drivers' functions are declared with types of our own, which have the layout of the vendor's but not the name.
    add_compile_options(-fno-sanitize=function)
    if(INGOT_SANITIZE MATCHES thread)
      # Tests that count allocations have their own operator new, which would clash with the static runtime's.
      execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.tsan-${CMAKE_SYSTEM_PROCESSOR}.so
                      OUTPUT_VARIABLE tsan_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
      cmake_path(GET tsan_runtime PARENT_PATH tsan_folder)
      add_link_options(-shared-libsan -frtlib-add-rpath)
      set(CMAKE_BUILD_RPATH ${tsan_folder})
    endif()
  endif()
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT INGOT_PRECOMPILE)
  # The base directory lets checkouts in different places share their objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include(cmake/dependencies.cmake)

# What all of our own C++ is compiled with.
add_library(ingot_settings INTERFACE)
target_include_directories(ingot_settings INTERFACE src include)
target_compile_options(ingot_settings INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(ingot_settings INTERFACE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# The runtime is compiled once. libingot exports its C API; the command, the module and the tests link the archive.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER runtime_sources EXCLUDE REGEX "/src/((bridge|cli|python|serve|triton_backend)/[^/]+|compiler/[a-z]+/[^/]+)$")
add_library(ingot_objects OBJECT ${runtime_sources})
target_link_libraries(ingot_objects PUBLIC ingot_settings)
target_compile_definitions(ingot_objects PRIVATE INGOT_VERSION="${PROJECT_VERSION}")
if(INGOT_FUZZ)
  target_compile_options(ingot_objects PRIVATE -fsanitize=fuzzer-no-link)
endif()
if(nvtx_headers)
  # Searched last, since the folder may be the system's own or hold a whole toolkit.
  set_property(SOURCE src/device/nvtx.cpp PROPERTY COMPILE_OPTIONS -DINGOT_NVTX -idirafter${nvtx_headers})
endif()
# A file with options of its own would be left out of a unity build.
if(NOT INGOT_UNITY)
  # The tile routines are plain loops, which vectorise only where floats neither trap nor set errno.
  file(GLOB tile_routines CONFIGURE_DEPENDS src/device/cpu/tile/routines/*.cpp)
  set_property(SOURCE ${tile_routines} PROPERTY COMPILE_OPTIONS
               -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd)
  set_property(SOURCE ${tile_routines} PROPERTY SKIP_PRECOMPILE_HEADERS ON)

  # Reading a plan or a kernel is allocation and lookup, which -O3 makes no faster, only larger.
  file(GLOB reader_sources CONFIGURE_DEPENDS src/base/*.cpp src/plan/*.cpp src/package/*.cpp
       src/device/cpu/tile/lower/*.cpp)
  set_property(SOURCE ${reader_sources} PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
  # The generation loop only queues work.
  file(GLOB lm_sources CONFIGURE_DEPENDS src/lm/*.cpp src/api/lm.cpp)
  set_property(SOURCE ${lm_sources} PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
endif()

add_library(ingot_runtime STATIC $<TARGET_OBJECTS:ingot_objects>)
target_link_libraries(ingot_runtime PUBLIC ingot_settings)

add_library(libingot SHARED $<TARGET_OBJECTS:ingot_objects>)
target_include_directories(libingot PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(libingot PRIVATE ingot_settings)
target_link_options(libingot PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(libingot PROPERTIES PREFIX "" LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

# The bridge to libtorch uses only the C API, and opens libtorch at run time. The command has a copy of its own.
file(GLOB bridge_sources CONFIGURE_DEPENDS src/bridge/*.cpp)
add_library(bridge_objects OBJECT ${bridge_sources})
target_link_libraries(bridge_objects PRIVATE ingot_settings)
target_compile_options(bridge_objects PRIVATE $<$<CONFIG:Release>:-Os>)
add_library(ingot_torch SHARED $<TARGET_OBJECTS:bridge_objects>)
target_link_libraries(ingot_torch PUBLIC libingot PRIVATE ${CMAKE_DL_LIBS})
target_link_options(ingot_torch PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(ingot_torch PROPERTIES INSTALL_RPATH $ORIGIN BUILD_RPATH_USE_ORIGIN ON)

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(ingot_command ${command_sources} $<TARGET_OBJECTS:bridge_objects>)
target_link_libraries(ingot_command PRIVATE ingot_runtime)
target_compile_options(ingot_command PRIVATE $<$<CONFIG:Release>:-Os>)
set_target_properties(ingot_command PROPERTIES OUTPUT_NAME ingot)

include(cmake/serve.cmake)

# The compiler is no part of the runtime. Only export loads it.
if(INGOT_PYTHON)
  file(GLOB compiler_sources CONFIGURE_DEPENDS src/compiler/*/*.cpp)
  nanobind_add_module(_ir NB_DOMAIN ingot_compiler NB_SUPPRESS_WARNINGS NOMINSIZE ${compiler_sources})
  target_link_libraries(_ir PRIVATE ingot_settings)
  target_compile_options(_ir PRIVATE $<$<CONFIG:Release>:-O1>)
endif()

if(INGOT_PYTHON)
  file(GLOB module_sources CONFIGURE_DEPENDS src/python/*.cpp)
  nanobind_add_module(_core NB_DOMAIN ingot NB_SUPPRESS_WARNINGS NOMINSIZE ${module_sources})
  target_link_libraries(_core PRIVATE ingot_runtime)
  target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(INGOT_EXAMPLES)
  file(GLOB example_sources CONFIGURE_DEPENDS examples/*.cpp)
  foreach(source IN LISTS example_sources)
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE libingot Threads::Threads)
  endforeach()
endif()

if(INGOT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(cmake/build_speed.cmake)
include(cmake/install.cmake)
