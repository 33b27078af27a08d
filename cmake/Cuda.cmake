# Sets SPILLWAY_HAS_CUDA and, where it is true, defines the target spillway_cuda_libraries.
set(SPILLWAY_HAS_CUDA OFF)
if(NOT SPILLWAY_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No CUDA compiler: building the CPU backend only")
  return()
endif()

# By default every card that nvcc knows gets machine code, since a driver that is older than nvcc cannot compile its PTX.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  set(architectures)
  foreach(architecture 80 86 89 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture}-real)
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} 90-virtual CACHE STRING "GPU architectures to compile for")
endif()
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Older CMake does not know nvcc's flag for C++20.
  set(CMAKE_CUDA_STANDARD 17)
endif()
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit REQUIRED)
# Not cached, so that a new CUDNN_PATH takes effect. NVIDIA's wheel has only the versioned name of the library.
set(CUDNN_PATH "$ENV{CUDNN_PATH}" CACHE PATH "The folder that holds cuDNN's include/ and lib/, if not the system's")
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDNN_PATH} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include NO_CACHE)
find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 cudnn NAMES_PER_DIR HINTS ${CUDNN_PATH} ${CUDAToolkit_LIBRARY_DIR}
             PATH_SUFFIXES lib lib64 NO_CACHE)
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(FATAL_ERROR "Found nvcc but no cuDNN 9. Run scripts/setup, or pass -DCUDNN_PATH=FOLDER or -DSPILLWAY_CUDA=OFF")
endif()
set(NCCL_PATH "$ENV{NCCL_PATH}" CACHE PATH "The folder that holds NCCL's include/ and lib/, if not the system's")
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_PATH} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include NO_CACHE)
find_library(NCCL_LIBRARY NAMES libnccl.so.2 nccl NAMES_PER_DIR HINTS ${NCCL_PATH} ${CUDAToolkit_LIBRARY_DIR}
             PATH_SUFFIXES lib lib64 NO_CACHE)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(FATAL_ERROR "Found nvcc but no NCCL 2. Run scripts/setup, or pass -DNCCL_PATH=FOLDER or -DSPILLWAY_CUDA=OFF")
endif()

# NVIDIA ships these headers inside Python wheels. Sets `variable` to the folder that holds `header`.
function(find_wheel_headers variable header name version folder severity)
  set(download ${PROJECT_BINARY_DIR}/${name}-${version})
  set(${variable} ${download}/${folder} CACHE PATH "The folder that holds ${header}")
  if(EXISTS ${${variable}}/${header})
    return()
  endif()
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12
            --dest ${download} nvidia-${name}==${version})
  file(GLOB wheel ${download}/*.whl)
  if(NOT wheel)
    message(${severity} "pip could not fetch nvidia-${name} ${version}. -D${variable}=FOLDER names one with ${header}")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${download} PATTERNS ${folder}/*)
endfunction()
find_wheel_headers(CUDNN_FRONTEND_DIR cudnn_frontend.h cudnn-frontend 1.18.0 include FATAL_ERROR)
# CUTLASS makes experts faster on Hopper GPUs alone, and takes over a minute to compile.
string(REPLACE native "${CMAKE_CUDA_ARCHITECTURES_NATIVE}" architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(architectures MATCHES "90|all")
  find_wheel_headers(CUTLASS_DIR cutlass/cutlass.h cutlass 4.2.0.0 cutlass_library/source/include WARNING)
else()
  set(CUTLASS_DIR "")
endif()

add_library(spillway_cuda_libraries INTERFACE)
target_include_directories(spillway_cuda_libraries SYSTEM INTERFACE
  ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_DIR} ${NCCL_INCLUDE_DIR})
# The static runtime finds the driver only when it is first used, so the program also starts where there is none.
target_link_libraries(spillway_cuda_libraries INTERFACE CUDA::cudart_static)
# The others are loaded on first use (runtime/cuda/lazy), from these folders if they are nowhere else.
get_filename_component(CUDNN_FOLDER ${CUDNN_LIBRARY} DIRECTORY)
get_filename_component(NCCL_FOLDER ${NCCL_LIBRARY} DIRECTORY)
set(SPILLWAY_GPU_LIBRARY_FOLDERS SPILLWAY_CUDA_FOLDER="${CUDAToolkit_LIBRARY_DIR}"
    SPILLWAY_CUDNN_FOLDER="${CUDNN_FOLDER}" SPILLWAY_NCCL_FOLDER="${NCCL_FOLDER}")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
add_compile_definitions(SPILLWAY_HAS_CUDA)
set(SPILLWAY_HAS_CUDA ON)
