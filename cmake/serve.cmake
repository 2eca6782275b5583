# The server and the back end for Triton Inference Server. Both use the runtime's archive, and libingot has neither.

file(GLOB serve_sources CONFIGURE_DEPENDS src/serve/*.cpp)
add_library(ingot_serve STATIC ${serve_sources})
target_link_libraries(ingot_serve PUBLIC ingot_runtime PRIVATE Boost::headers)
target_compile_options(ingot_serve PRIVATE $<$<CONFIG:Release>:-O2>)
if(INGOT_FUZZ)
  target_compile_options(ingot_serve PRIVATE -fsanitize=fuzzer-no-link)
endif()
target_link_libraries(ingot_command PRIVATE ingot_serve)

# The server that loads it defines Triton's functions. It stays loaded, since the CPU device's threads outlive a model.
file(GLOB backend_sources CONFIGURE_DEPENDS src/triton_backend/*.cpp)
add_library(triton_ingot MODULE ${backend_sources})
target_link_libraries(triton_ingot PRIVATE ingot_serve)
target_compile_options(triton_ingot PRIVATE $<$<CONFIG:Release>:-Os>)
target_link_options(triton_ingot PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/triton_exports.map)
