# Nothing here downloads: what the system lacks comes from the Python environment, where pip put it.

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 QUIET)
find_package(Boost 1.88 CONFIG QUIET)

if(INGOT_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NOT nlohmann_json_FOUND OR NOT Boost_FOUND)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
else()
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
endif()

function(find_python_package module result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import ${module}; print(${module}.__path__[0])"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${module} was not found. Install it with: ${Python_EXECUTABLE} -m pip install ${module}")
  endif()
  set(${result} ${path} PARENT_SCOPE)
endfunction()

if(NOT nlohmann_json_FOUND)
  find_python_package(nlohmann_json json_root)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${json_root}/include)
endif()

# For Beast, the server's HTTP library, which is only headers.
if(NOT Boost_FOUND)
  find_python_package(libboost_headers boost_root)
  add_library(Boost::headers INTERFACE IMPORTED)
  target_include_directories(Boost::headers INTERFACE ${boost_root}/include)
endif()

# NVIDIA's wheels share one namespace package. The result is not cached, since pip deletes its build environment.
set(nvidia_folders)
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';')"
                  OUTPUT_VARIABLE nvidia_folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(nvtx_headers nvtx3/nvToolsExt.h HINTS ${nvidia_folders} ENV CUDA_HOME /usr/local/cuda
          PATH_SUFFIXES cu13/include nvtx/include include NO_CACHE)
if(NOT nvtx_headers)
  message(WARNING "NVTX's headers were not found, so profilers will show no ranges. `pip install nvidia-nvtx` has them.")
endif()

if(INGOT_PYTHON)
  find_python_package(nanobind nanobind_root)
  find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_root}/cmake NO_DEFAULT_PATH)
endif()
