# Generates, builds and installs the kernel library. docs/ahead-of-time.md describes the options.

cmake_minimum_required(VERSION 3.20)
project(NormKernels LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

set(NORM_TARGET gfx942 CACHE STRING "cpu, or chips of one vendor, separated by commas")
set(NORM_API "" CACHE STRING "norm-gen's --api")
set(NORM_TRAITS "" CACHE STRING "norm-gen's --traits")
set(NORM_RECEIPT "" CACHE STRING "norm-gen's --receipt")
set(NORM_FILTER "" CACHE STRING "norm-gen's --filter")
set(NORM_MODEL "" CACHE FILEPATH "An IR file whose kernels are built in place of the standard set")
option(NORM_SHARED "Build a shared library, and not a static one" ON)

set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
set(norm_gen "${Python3_EXECUTABLE}" -m norm_mlir.tools.norm_gen "--working_path=${generated}")
foreach(flag target api traits receipt filter)
  string(TOUPPER "NORM_${flag}" variable)
  string(REPLACE ";" "," value "${${variable}}")
  if(NOT value STREQUAL "")
    list(APPEND norm_gen "--${flag}=${value}")
  endif()
endforeach()
set(model "")
if(NORM_MODEL)
  get_filename_component(model "${NORM_MODEL}" ABSOLUTE BASE_DIR "${CMAKE_SOURCE_DIR}")
endif()

# Python starts beside the package that holds this file, and so imports that one.
get_filename_component(package "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
get_filename_component(beside_package "${package}" DIRECTORY)
file(GLOB_RECURSE compiler FOLLOW_SYMLINKS "${package}/*.py")
file(GLOB planner "${package}/_aot/*.py")
file(GLOB fixed_sources "${CMAKE_CURRENT_LIST_DIR}/*.[ch]")

execute_process(
  COMMAND ${norm_gen} --list_blobs ${model}
  WORKING_DIRECTORY "${beside_package}"
  RESULT_VARIABLE failed ERROR_VARIABLE errors)
if(failed)
  message(FATAL_ERROR "${Python3_EXECUTABLE} cannot list the kernels:\n${errors}")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${planner} ${model})
file(STRINGS "${generated}/norm_blobs.txt" blobs ENCODING UTF-8)

# The tables are written last, and embed a GPU's code. Make would start a process for each further OUTPUT.
set(tables "${generated}/norm_tables.c")
list(REMOVE_ITEM blobs "${tables}")
add_custom_command(
  OUTPUT "${tables}"
  BYPRODUCTS ${blobs}
  COMMAND ${norm_gen} --gen_blobs ${model}
  DEPENDS ${compiler} ${fixed_sources} ${model}
  WORKING_DIRECTORY "${beside_package}"
  COMMENT "Generating kernels for ${NORM_TARGET}"
  USES_TERMINAL VERBATIM)
add_custom_target(norm_blobs DEPENDS "${tables}")

list(FILTER blobs INCLUDE REGEX "\\.[co]$")
if(NORM_SHARED)
  add_library(norm_kernels SHARED "${tables}" ${blobs})
else()
  add_library(norm_kernels STATIC "${tables}" ${blobs})
endif()
add_library(NormKernels::norm_kernels ALIAS norm_kernels)
add_dependencies(norm_kernels norm_blobs)

file(STRINGS "${package}/__init__.py" version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
# The soname gives the oldest release whose programs can load this library.
set_target_properties(norm_kernels PROPERTIES
  C_STANDARD 11 POSITION_INDEPENDENT_CODE ON VERSION ${version} SOVERSION 0.1)
target_compile_options(norm_kernels PRIVATE $<$<CONFIG:>:-O2>)
target_include_directories(norm_kernels PUBLIC
  "$<BUILD_INTERFACE:${generated}>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(norm_kernels PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)

set(package_files "${CMAKE_INSTALL_LIBDIR}/cmake/NormKernels")
string(REGEX REPLACE "[, ]+" ";" chips "${NORM_TARGET}")
configure_package_config_file(NormKernelsConfig.cmake.in NormKernelsConfig.cmake
  INSTALL_DESTINATION "${package_files}")
write_basic_package_version_file(NormKernelsConfigVersion.cmake VERSION ${version} COMPATIBILITY SameMajorVersion)
install(TARGETS norm_kernels EXPORT NormKernels)
install(FILES norm_kernels.h TYPE INCLUDE)
install(EXPORT NormKernels NAMESPACE NormKernels:: FILE NormKernelsTargets.cmake DESTINATION "${package_files}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/NormKernelsConfig.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/NormKernelsConfigVersion.cmake" DESTINATION "${package_files}")
