set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_grpo_kernels bindings.cpp cpu/dispatch.cpp)

# Linking the system's OpenMP by name shares the thread pool that torch has already loaded.
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  do_without("No OpenMP" "the CPU kernels will run on one thread")
endif()

# One source, compiled once for each instruction set; cpu/dispatch.cpp picks at run time.
function(add_cpu_variant name lanes)
  add_library(cpu_${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE GRPO_VARIANT=${name} GRPO_LANES=${lanes})
  target_compile_options(cpu_${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(cpu_${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_grpo_kernels PRIVATE cpu_${name})
endfunction()

add_cpu_variant(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_variant(avx2 8 -mavx2 -mfma -mf16c)  # F16C is older than AVX2, and every processor with that has it.
  add_cpu_variant(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_grpo_kernels PRIVATE GRPO_X86)
endif()

# CMake's own CUDA support settles on one nvcc, and stops the install if that fails. The script tries each in turn.
file(GLOB cuda_inputs cuda/* *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cuda_inputs})
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/cuda/build.py ${CMAKE_CXX_COMPILER} ${CMAKE_CURRENT_BINARY_DIR}
  OUTPUT_VARIABLE cuda_objects OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(_grpo_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
if(cuda_objects)
  target_compile_definitions(_grpo_kernels PRIVATE GRPO_CUDA)
  # A static runtime lets the module load on a machine without a driver. Hidden, it cannot meet torch's own.
  target_link_libraries(_grpo_kernels PRIVATE ${cuda_objects} ${CMAKE_DL_LIBS} rt pthread)
  target_link_options(_grpo_kernels PRIVATE LINKER:--exclude-libs,libcudart_static.a)
else()
  do_without("No CUDA kernels" "a GPU will run on the Triton or the torch back end")
endif()

install(TARGETS _grpo_kernels LIBRARY DESTINATION .)
install(FILES _grpo_kernels.pyi DESTINATION .)

# nanobind and its hash map are linked in, and their licences ask that their notices travel with the binary.
file(GLOB nanobind_licence ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${nanobind_licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
file(GLOB robin_map_header ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h)  # Its only copy of the notice.
install(FILES ${robin_map_header} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/robin-map)
