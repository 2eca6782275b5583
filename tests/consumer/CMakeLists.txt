# A project of its own, which knows only an installed Ingot.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C)

find_package(ingot 0.1 REQUIRED)

add_executable(consumer main.c)
set_target_properties(consumer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(consumer PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(consumer PRIVATE ingot::ingot)
