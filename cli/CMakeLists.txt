find_package(CLI11 2.1 REQUIRED)

add_library(shardkit_commands STATIC)
shardkit_add_sources(shardkit_commands FOLDERS . EXCLUDE "main\\.cpp$" /reference/)
target_link_libraries(shardkit_commands PUBLIC shardkit shardkit_internals CLI11::CLI11)
# Nothing here is on a hot path, and the headers are heavy.
target_compile_options(shardkit_commands PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(shardkit_program main.cpp)
set_target_properties(shardkit_program PROPERTIES OUTPUT_NAME shardkit)
target_link_libraries(shardkit_program PRIVATE shardkit_commands)
if(SHARDKIT_PORTABLE)
  target_link_options(shardkit_program PRIVATE -static-libstdc++ -static-libgcc)
endif()
install(TARGETS shardkit_program)

if(SHARDKIT_MPI AND NOT SHARDKIT_PORTABLE)
  find_package(MPI COMPONENTS C)
  if(MPI_C_FOUND)
    add_executable(shardkit-mpi mpi_main.cpp)
    target_compile_definitions(shardkit-mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
    target_link_libraries(shardkit-mpi PRIVATE shardkit_commands MPI::MPI_C)
    install(TARGETS shardkit-mpi)
  endif()
endif()

# man/ and completions/ are kept in the repository, so only the tests and `./dev reference` need this.
if(SHARDKIT_TESTS)
  add_executable(shardkit-reference)
  shardkit_add_sources(shardkit-reference FOLDERS reference)
  target_compile_definitions(shardkit-reference PRIVATE SHARDKIT_DATE="${SHARDKIT_DATE}")
  target_compile_options(shardkit-reference PRIVATE -O0)
  target_link_libraries(shardkit-reference PRIVATE shardkit_commands)
endif()
