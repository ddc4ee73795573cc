find_package(Catch2 CONFIG REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(unit_tests ${test_sources})
unify_by_folder(unit_tests ${test_sources})
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(unit_tests PRIVATE -O0)  # Catch2's macros are slow to optimise
set_source_files_properties(optimality_test.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(unit_tests PRIVATE graphopt_core)
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  target_link_libraries(unit_tests PRIVATE Catch2::Catch2WithMain)
else()
  target_link_libraries(unit_tests PRIVATE Catch2::Catch2)
  target_compile_definitions(unit_tests PRIVATE GRAPHOPT_CATCH2_V2)
endif()
target_compile_definitions(unit_tests PRIVATE GRAPHOPT_DOCS="${PROJECT_SOURCE_DIR}/docs")
add_test(NAME unit COMMAND unit_tests)
set_tests_properties(unit PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)  # the tensors are tiny

if(GRAPHOPT_SANITIZE)
  target_compile_definitions(unit_tests PRIVATE GRAPHOPT_SANITIZE)
  add_executable(fuzz ../fuzz/fuzz.cpp ../fuzz/mutator.cpp)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz OBJECT EXCLUDE_FROM_ALL ../fuzz/fuzz.cpp ../fuzz/mutator.cpp)  # for the linter
endif()
target_compile_definitions(fuzz PRIVATE GRAPHOPT_TESTDATA="${PROJECT_SOURCE_DIR}/testdata")
target_link_libraries(fuzz PRIVATE graphopt_core)
