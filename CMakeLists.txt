cmake_minimum_required(VERSION 3.20)
project(tonnage LANGUAGES CXX)

option(TONNAGE_EMULATE "Also build the widest kernels in plain code, so that any machine can test them" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)

# Each build is a module of its own. In one library, the linker could pick the AVX-512 copy of an inline function
# for the portable code.
function(add_build name)
  nanobind_add_module(_${name} NOMINSIZE ${sources})
  target_compile_definitions(_${name} PRIVATE TONNAGE_BUILD=build_${name} TONNAGE_MODULE=_${name})
  target_compile_options(_${name} PRIVATE -O3 -fno-math-errno -ffp-contract=fast -Wall -Wextra ${ARGN})
  target_precompile_headers(_${name} PRIVATE csrc/simd.h <functional> <optional> <thread> <vector>)
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  install(TARGETS _${name} LIBRARY DESTINATION tonnage/kernels/cpu)
endfunction()

set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  # GCC 12 warns about the deliberately undefined operands inside its own AVX-512 header.
  list(APPEND avx512 -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_build(avx2 ${avx2})
  add_build(avx2_vnni ${avx2} -mavxvnni)
  add_build(avx512 ${avx512})
  add_build(avx512_vnni ${avx512} -mavx512vnni)
  add_build(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
endif()
if(TONNAGE_EMULATE)
  add_build(emulated -O1 -Wno-psabi -DTONNAGE_EMULATE)
endif()
