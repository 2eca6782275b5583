find_package(GTest QUIET)
if(NOT GTest_FOUND)
  # Where `make test` puts the sources when the system has no GoogleTest.
  find_path(GTEST_SOURCES src/gtest-all.cc PATHS ${PROJECT_SOURCE_DIR}/.venv/src/gtest_vendor NO_DEFAULT_PATH)
  if(NOT GTEST_SOURCES)
    message(FATAL_ERROR "The C++ tests need GoogleTest: install libgtest-dev or gtest-devel, or run `make test`")
  endif()
  add_library(gtest_main STATIC ${GTEST_SOURCES}/src/gtest-all.cc ${GTEST_SOURCES}/src/gtest_main.cc)
  target_include_directories(gtest_main SYSTEM PUBLIC ${GTEST_SOURCES}/include PRIVATE ${GTEST_SOURCES})
  target_compile_options(gtest_main PRIVATE -O0)
  add_library(GTest::gtest_main ALIAS gtest_main)
endif()
include(GoogleTest)

# Each folder with a *_test.cpp is one program, test_<folder>, made of all the folder's sources.
file(GLOB tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM tests REPLACE "/.*" "" OUTPUT_VARIABLE areas)
list(REMOVE_DUPLICATES areas)
add_custom_target(cpp_tests)
foreach(area IN LISTS areas)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cpp)
  add_executable(test_${area} ${sources})
  target_include_directories(test_${area} PRIVATE .)
  target_link_libraries(test_${area} PRIVATE ingot_serve GTest::gtest_main)
  # Tests take far longer to optimise than to run.
  target_compile_options(test_${area} PRIVATE -O0)
  set_target_properties(test_${area} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  gtest_discover_tests(test_${area} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  add_dependencies(cpp_tests test_${area})
endforeach()

# test_fuzz replays inputs through the fuzzers' own functions, so they are built and run with any compiler.
target_compile_definitions(test_fuzz PRIVATE INGOT_TEST_FOLDER="${PROJECT_SOURCE_DIR}/tests")
if(INGOT_FUZZ)
  add_executable(fuzzer fuzz/targets.cpp fuzz/server_target.cpp libfuzzer/main.cpp)
  target_include_directories(fuzzer PRIVATE .)
  target_link_libraries(fuzzer PRIVATE ingot_serve)
  target_compile_definitions(fuzzer PRIVATE INGOT_TEST_FOLDER="${PROJECT_SOURCE_DIR}/tests")
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(cpp_tests fuzzer)
  set_target_properties(fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

# The runtime's GPU tests run a second time on a fake driver, which stands in for cuBLASLt and cuDNN too.
file(GLOB sources CONFIGURE_DEPENDS fake_cuda/*.cpp)
set(fake_folder ${PROJECT_BINARY_DIR}/fake_cuda)
add_library(fake_cuda SHARED ${sources})
target_include_directories(fake_cuda PRIVATE .)
target_link_libraries(fake_cuda PRIVATE ingot_settings)
target_compile_options(fake_cuda PRIVATE -O1)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_folder})
add_custom_command(TARGET fake_cuda POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 ${fake_folder}/libcublasLt.so.13
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 ${fake_folder}/libcudnn.so.9)
add_dependencies(test_runtime fake_cuda)
add_test(NAME RuntimeOnFakeDriver COMMAND test_runtime --gtest_filter=-*/cpu)
set_tests_properties(RuntimeOnFakeDriver PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${fake_folder})
# The test that is left out relies on whole pages.
add_test(NAME RuntimeWithoutVirtualMemory
  COMMAND test_runtime --gtest_filter=*/cuda:Gpu.*:Capture.*-Gpu.GraphsCountAgainstTheBudget*)
set_tests_properties(RuntimeWithoutVirtualMemory PROPERTIES
  ENVIRONMENT "LD_LIBRARY_PATH=${fake_folder};INGOT_FAKE_NO_VIRTUAL_MEMORY=1")

# A stand-in for NCCL lies beside it.
add_library(fake_nccl SHARED fake_nccl/nccl.cpp)
target_include_directories(fake_nccl PRIVATE .)
target_link_libraries(fake_nccl PRIVATE ingot_settings fake_cuda)
target_compile_options(fake_nccl PRIVATE -O0)
set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${fake_folder})
add_dependencies(test_runtime fake_nccl)

add_subdirectory(fake_hip)

# The real cuDNN, where the machine has it, builds plans over a driver that runs nothing.
add_library(idle_cuda SHARED idle_cuda/driver.cpp)
set_target_properties(idle_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/idle_cuda)
add_dependencies(test_device idle_cuda)
add_test(NAME CudnnPlansOnIdleDriver COMMAND test_device --gtest_filter=CudnnPlans.*)
# cuDNN opens and closes libraries that do not free their memory.
set_tests_properties(CudnnPlansOnIdleDriver PROPERTIES
  ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/idle_cuda;LSAN_OPTIONS=detect_leaks=0")

# NVIDIA's headers, where the machine has them, are what our own declarations are compared with.
find_path(INGOT_CUDA_HEADERS cublasLt.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(INGOT_CUDA_HEADERS)
  target_include_directories(test_device SYSTEM PRIVATE ${INGOT_CUDA_HEADERS})
endif()
