# A project of its own, which uses the installed library. Give its prefix as CMAKE_PREFIX_PATH.

cmake_minimum_required(VERSION 3.20)
project(check_kernels LANGUAGES C)

find_package(NormKernels 0.1 REQUIRED)

add_executable(check_kernels main.c device.c formats.c reference.c)
target_compile_options(check_kernels PRIVATE $<$<CONFIG:>:-O2>)
target_link_libraries(check_kernels PRIVATE NormKernels::norm_kernels ${CMAKE_DL_LIBS} m)
