# MPI, as a module that the program loads under mpirun.

add_library(graphopt_mpi MODULE ranks.cpp)
target_include_directories(graphopt_mpi PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(graphopt_mpi PRIVATE MPI::MPI_CXX Threads::Threads)
set_target_properties(graphopt_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS graphopt_mpi DESTINATION lib/graphopt)
