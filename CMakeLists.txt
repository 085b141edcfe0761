# Builds the one kernel source once per instruction set; runtime/kernels/cpu.py picks a build at run time.
cmake_minimum_required(VERSION 3.18)
project(sglang_repro LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

function(add_kernels instructions)
  set(module _simd_${instructions})
  nanobind_add_module(${module} NOMINSIZE runtime/kernels/native/module.cpp)
  target_compile_definitions(${module} PRIVATE MODULE_NAME=${module} INSTRUCTIONS=${instructions})
  target_compile_options(${module} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wall ${ARGN})
  target_link_libraries(${module} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS ${module} LIBRARY DESTINATION sglang_repro/runtime/kernels)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl)
endif()
