cmake_minimum_required(VERSION 3.18)
project(playhead LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The compiler may neither fuse nor reorder float arithmetic: the same request must give the same
# bits whichever tile shape it lands in. Kernels ask for FMA by name.
set(OPTIMISE -O3 CACHE STRING "A lower level compiles sooner, and gives the same bits")
set(PLAYHEAD_FLAGS ${OPTIMISE} -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(SANITIZE)
  list(APPEND PLAYHEAD_FLAGS -O1 -g1)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
endif()

add_library(playhead_core STATIC
  csrc/adapter.cpp
  csrc/device.cpp
  csrc/matrix.cpp
  csrc/pool.cpp
  csrc/recording.cpp
  csrc/round_weights.cpp
  csrc/self_check.cpp
  csrc/step_buffers.cpp)
target_include_directories(playhead_core PUBLIC csrc)
target_compile_options(playhead_core PRIVATE ${PLAYHEAD_FLAGS})
target_link_libraries(playhead_core PUBLIC Threads::Threads)

# One source, compiled once per instruction set into a namespace of that name.
function(add_kernel_table name features)
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE csrc)
  list(TRANSFORM features PREPEND PLAYHEAD_)
  target_compile_definitions(kernels_${name} PRIVATE PLAYHEAD_ISA=${name} ${features})
  target_compile_options(kernels_${name} PRIVATE ${PLAYHEAD_FLAGS} ${ARGN})
  target_sources(playhead_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernel_table(baseline BASELINE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_table(avx2 AVX2 ${AVX2})
  add_kernel_table(avx2_vnni "AVX2;VNNI" ${AVX2} -mavxvnni)
  add_kernel_table(avx512 AVX512 ${AVX512})
  add_kernel_table(avx512_vnni "AVX512;VNNI" ${AVX512} -mavx512vnni)
  add_kernel_table(avx512_bf16 "AVX512;VNNI;BF16" ${AVX512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_table(neon NEON)
  add_kernel_table(neon_dotprod "NEON;DOTPROD" -march=armv8.2-a+dotprod)
  add_kernel_table(neon_bf16 "NEON;DOTPROD;BF16" -march=armv8.2-a+dotprod+bf16)
endif()

if(SKBUILD OR SANITIZE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # Each op registers itself. From an archive, the linker would leave those files out.
  file(GLOB OPS CONFIGURE_DEPENDS csrc/ops/*.cpp)
  add_library(playhead_ops OBJECT ${OPS})
  target_compile_options(playhead_ops PRIVATE ${PLAYHEAD_FLAGS})
  target_link_libraries(playhead_ops PRIVATE playhead_core)
  if(SKBUILD_SABI_VERSION)
    # One wheel for every Python from 3.11. What needs more than the stable ABI is nanobind-backend.
    nanobind_add_module(_native BACKEND_MODULE nanobind_backend csrc/python/module.cpp)
  else()
    nanobind_add_module(_native NB_STATIC csrc/python/module.cpp)
  endif()
  target_link_libraries(_native PRIVATE playhead_ops playhead_core)
  install(TARGETS _native LIBRARY DESTINATION playhead/backends/cpu)
endif()
if(NOT SKBUILD)
  add_executable(check_kernels tests/native/check_kernels.cpp)
  target_compile_options(check_kernels PRIVATE ${PLAYHEAD_FLAGS})
  target_link_libraries(check_kernels PRIVATE playhead_core)
endif()
