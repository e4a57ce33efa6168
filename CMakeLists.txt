cmake_minimum_required(VERSION 3.18...3.31)
project(foveal LANGUAGES CXX)

option(FOVEAL_SANITIZE "Build with AddressSanitizer and UBSan, as tests/sanitize.py does" OFF)

# MinGW's GCC cannot align its stack for AVX.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  message(FATAL_ERROR "The kernels use GCC's and Clang's vector types. On Windows, build with clang-cl.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native STABLE_ABI csrc/arguments.cpp csrc/module.cpp csrc/module_causal.cpp
                    csrc/module_kriging.cpp csrc/module_packed.cpp csrc/processor.cpp csrc/runtime.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# GCC's OpenMP on Linux is torch's too, so the two share their threads. Any other would be a second runtime in the
# process, which aborts on macOS and Windows. There runtime.cpp starts threads of its own.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

# The binary names its sources and their hashes, so that in a checkout ops/binary.py can tell when it is stale.
file(GLOB sources csrc/[a-z]*.cpp csrc/[a-z]*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(hashes "")
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME)
  file(SHA256 "${source}" hash)
  string(SUBSTRING ${hash} 0 16 hash)
  string(APPEND hashes "${name}:${hash} ")
endforeach()
file(CONFIGURE OUTPUT sources.h CONTENT "#define FOVEAL_SOURCES \"${hashes}\"\n")
target_include_directories(_native PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

set(optimise -O3)
if(FOVEAL_SANITIZE)
  set(optimise -O1)
  set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_definitions(FOVEAL_SANITIZE)
  list(APPEND optimise -g1 -fno-omit-frame-pointer ${sanitize})
  target_compile_options(_native PRIVATE ${optimise})
  target_link_options(_native PRIVATE ${sanitize})
endif()

# Every kernel is written once, and compiled once per instruction set into a namespace of that name.
set(kernels bidirectional.cpp bidirectional_backward.cpp causal_conv.cpp decayed.cpp fused_mlp.cpp
            fused_mlp_backward.cpp gated_norm.cpp kriging.cpp multiply.cpp packed.cpp packed_attention.cpp
            packed_product.cpp refine.cpp scan.cpp table.cpp tree.cpp)
list(TRANSFORM kernels PREPEND csrc/)
function(add_instruction_set name)
  set(flags ${optimise} -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN})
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
