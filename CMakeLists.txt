cmake_minimum_required(VERSION 3.18...3.31)
project(foveal LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use GCC's and Clang's vector types. On Windows, build with clang-cl.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

nanobind_add_module(_native csrc/module.cpp csrc/module_causal.cpp csrc/runtime.cpp)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

# Every kernel is written once, and compiled once per instruction set into a namespace of that name.
set(kernels bidirectional.cpp bidirectional_backward.cpp causal_conv.cpp decayed.cpp frozen_map.cpp gated_norm.cpp
            multiply.cpp scan.cpp table.cpp token_map.cpp token_map_backward.cpp tree.cpp)
list(TRANSFORM kernels PREPEND csrc/)
function(add_instruction_set name)
  set(flags -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN})
  if(MSVC)
    list(TRANSFORM flags PREPEND "/clang:")
  endif()
  add_library(${name} OBJECT ${kernels})
  target_compile_definitions(${name} PRIVATE FOVEAL_ISA=${name})
  target_compile_options(${name} PRIVATE ${flags})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#ifndef __x86_64__\n#error\n#endif\nint main() {}" FOVEAL_X86)
if(FOVEAL_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw)
  target_compile_definitions(_native PRIVATE FOVEAL_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION foveal)
