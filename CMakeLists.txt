cmake_minimum_required(VERSION 3.22)
project(graphopt VERSION 0.1.0 LANGUAGES CXX)

option(GRAPHOPT_TESTS "Build the unit tests, which need Catch2" OFF)
option(GRAPHOPT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Fused multiply-adds would let the same input give another plan on another machine.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
if(GRAPHOPT_WERROR)
  add_compile_options(-Werror)
endif()

find_package(Boost 1.74 CONFIG REQUIRED)
find_package(CLI11 2 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json 3.10 CONFIG REQUIRED)
find_package(simdjson CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS lib/*.cpp passes/*.cpp)
add_library(graphopt_core STATIC ${core_sources})
target_include_directories(graphopt_core PUBLIC lib .)
target_link_libraries(graphopt_core PUBLIC fmt::fmt Threads::Threads PRIVATE Boost::headers nlohmann_json::nlohmann_json
                      simdjson::simdjson)

file(GLOB tool_sources CONFIGURE_DEPENDS tools/graphopt/*.cpp)
add_executable(graphopt ${tool_sources})
target_compile_definitions(graphopt PRIVATE GRAPHOPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(graphopt PRIVATE graphopt_core CLI11::CLI11 spdlog::spdlog)
install(TARGETS graphopt)

if(GRAPHOPT_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()
