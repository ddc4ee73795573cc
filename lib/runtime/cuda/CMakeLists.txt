# The CUDA back end, as a module that the program loads on demand.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
# As a flag, since a CMake older than its nvcc knows no standards of it.
unset(CMAKE_CXX_STANDARD)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(WARNING "nvcc is present but cuDNN is not, so the CUDA back end is left out")
  return()
endif()

add_library(graphopt_cuda MODULE backend.cpp convolution.cpp launches.cu)
target_include_directories(graphopt_cuda PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_include_directories(graphopt_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_compile_options(graphopt_cuda PRIVATE -std=c++20 "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=2>")
target_link_libraries(graphopt_cuda PRIVATE CUDA::cudart_static CUDA::cublas ${CUDNN_LIBRARY})
target_link_options(graphopt_cuda PRIVATE LINKER:--no-undefined)
set_target_properties(graphopt_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS graphopt_cuda DESTINATION lib/graphopt)
