cmake_minimum_required(VERSION 3.20)
project(norm-mlir LANGUAGES NONE)

# Uses the Python given as Python3_EXECUTABLE, or else the one that `make` sets up, or else an active one.
if(NOT Python3_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python3_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c "import norm_mlir"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  RESULT_VARIABLE missing OUTPUT_QUIET ERROR_QUIET)
set(remedy "Run `make lit` in ${PROJECT_SOURCE_DIR} once, or `pip install -e \".[dev]\"` with that Python.")
if(missing)
  message(FATAL_ERROR "${Python3_EXECUTABLE} lacks the packages that norm-mlir needs. ${remedy}")
endif()

# The library needs no lit, and the tests need no C compiler.
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -I -c "import lit, norm_mlir"
  RESULT_VARIABLE missing OUTPUT_QUIET ERROR_QUIET)
if(missing)
  message(STATUS "No check-norm target: ${Python3_EXECUTABLE} lacks norm-mlir or lit. ${remedy}")
else()
  add_custom_target(check-norm
    COMMAND "${Python3_EXECUTABLE}" -c "from lit.main import main; main()"
            -sv "--param=output=${PROJECT_BINARY_DIR}/lit" "${PROJECT_SOURCE_DIR}/test"
    COMMENT "Running the lit tests"
    USES_TERMINAL VERBATIM)
endif()

include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
  add_subdirectory(norm_mlir/_aot/library library)
else()
  message(WARNING "There is no C compiler, so the kernel library is left out.")
endif()
