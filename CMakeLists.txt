cmake_minimum_required(VERSION 3.18...3.31)
project(lowbit LANGUAGES CXX)

option(LOWBIT_PYTHON "Build the extension module" ON)
option(LOWBIT_DRIVER "Build the program that lets the tests run the core without Python" OFF)
option(LOWBIT_WERROR "Treat compiler warnings as errors" OFF)
set(LOWBIT_SANITIZE "" CACHE STRING "The sanitizers to build with, as -fsanitize takes them")

if(MSVC)
  message(FATAL_ERROR "lowbit's kernels use GNU vector extensions: build with gcc or clang.")
endif()
if(CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(FATAL_ERROR "lowbit needs a little-endian processor.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No fused multiply-add unless it is written out: every instruction set must give the same bytes.
add_compile_options(-ffp-contract=off)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${LOWBIT_WERROR}>:-Werror>)
if(LOWBIT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -fsanitize=${LOWBIT_SANITIZE} -fno-sanitize-recover=all")
endif()
include_directories(core_cpp)
find_package(Threads REQUIRED)

# Sources are found by where they lie: under kernels/ for each instruction set, under bindings/ for
# the extension module, and anywhere else once.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core_cpp/*.cpp)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS core_cpp/kernels/*.cpp)
file(GLOB python_sources CONFIGURE_DEPENDS core_cpp/bindings/python/*.cpp)
file(GLOB xla_sources CONFIGURE_DEPENDS core_cpp/bindings/xla/*.cpp)
list(REMOVE_ITEM core_sources ${kernel_sources} ${python_sources} ${xla_sources})

add_library(lowbit_core STATIC ${core_sources})
target_link_libraries(lowbit_core PUBLIC Threads::Threads)

# One more compilation of the kernels, in the namespace `isa`. Further arguments are its flags.
function(add_kernels isa vector_bytes)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE
    LOWBIT_ISA=${isa} LOWBIT_VECTOR_BYTES=${vector_bytes})
  if(NOT isa STREQUAL "baseline")
    target_compile_definitions(kernels_${isa} PRIVATE LOWBIT_INTRINSICS="simd/${isa}.h")
  endif()
  if(LOWBIT_SANITIZE)  # With every check inlined as well, they would take many minutes to compile.
    target_compile_definitions(kernels_${isa} PRIVATE always_inline=unused flatten=unused)
  endif()
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(lowbit_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
add_kernels(baseline 16)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 32 -mavx2 -mf16c -mfma)
  add_kernels(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(lowbit_core PUBLIC LOWBIT_X86_KERNELS)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon 16)
  target_compile_definitions(lowbit_core PUBLIC LOWBIT_NEON_KERNELS)
endif()

if(LOWBIT_DRIVER)
  add_executable(driver tests/core/driver.cpp)
  target_link_libraries(driver PRIVATE lowbit_core)
endif()

if(LOWBIT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS ${python_sources})
  target_link_libraries(_core PRIVATE lowbit_core)
  # Most of their time goes to pybind11's and XLA's headers, so each group is compiled as one file.
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${python_sources} PROPERTIES UNITY_GROUP python)
  set_source_files_properties(${xla_sources} PROPERTIES UNITY_GROUP xla)
  install(TARGETS _core DESTINATION lowbit)

  # XLA's FFI headers come with jaxlib, which pyproject.toml pins where this Python has one.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(Python_VERSION VERSION_GREATER_EQUAL 3.10 AND EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
    target_sources(_core PRIVATE ${xla_sources})
    target_include_directories(_core SYSTEM PRIVATE "${jaxlib}/include")
  else()
    message(STATUS "lowbit: building without the XLA binding")
  endif()
endif()
