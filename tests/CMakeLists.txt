add_subdirectory(fuzz)
if(NOT SHARDKIT_TESTS)
  return()
endif()

find_package(doctest REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(ZLIB REQUIRED)

# doctest's implementation is in main.cpp, which must be compiled by itself.
add_executable(shardkit-tests unit/main.cpp)
shardkit_add_sources(shardkit-tests FOLDERS unit support EXCLUDE "main\\.cpp$")
target_link_libraries(shardkit-tests PRIVATE fuzz_targets doctest::doctest rapidcheck ZLIB::ZLIB)
target_compile_definitions(shardkit-tests PRIVATE SHARDKIT_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# The time goes into the library, and compiling these with optimization takes longer than running them.
target_compile_options(shardkit-tests PRIVATE -O0)

# The `store` suite needs files laid out for it: cli/test_s3.py runs it, on a folder and on S3.
add_test(NAME unit COMMAND shardkit-tests --test-suite-exclude=store,engine)
add_test(NAME engine COMMAND shardkit-tests --test-suite=engine)
# `unit` has run the kernels on the widest vector unit that the processor has.
foreach(unit baseline avx2)
  add_test(NAME kernels-${unit} COMMAND shardkit-tests --test-suite=kernels)
  set_tests_properties(kernels-${unit} PROPERTIES ENVIRONMENT SHARDKIT_VECTORS=${unit})
endforeach()

add_executable(shardkit-toy)
shardkit_add_sources(shardkit-toy FOLDERS toy)
target_link_libraries(shardkit-toy PRIVATE shardkit_commands)
target_compile_options(shardkit-toy PRIVATE -O0)

# cli/test_sinks.py loads this into the program.
add_library(failing-calls MODULE faults/failing_calls.cpp)
target_link_libraries(failing-calls PRIVATE ${CMAKE_DL_LIBS})

# cli/test_inventory.py loads this one.
add_library(logged-opens MODULE faults/logged_opens.cpp)
target_link_libraries(logged-opens PRIVATE ${CMAKE_DL_LIBS})

# cli/test_slow_storage.py and the benchmark load this one.
add_library(slow-calls MODULE faults/slow_calls.cpp)
target_link_libraries(slow-calls PRIVATE ${CMAKE_DL_LIBS})

# The benchmark's `mount` job needs this; `./dev` installs the library.
find_package(PkgConfig REQUIRED)
pkg_check_modules(FUSE IMPORTED_TARGET fuse3>=3.12)
if(FUSE_FOUND)
  add_executable(slow-mount bench/slow_mount.cpp)
  target_link_libraries(slow-mount PRIVATE PkgConfig::FUSE)
endif()

# cli/test_shipped.py builds this against the installed package; here it is only compiled and linted.
add_library(example OBJECT ${PROJECT_SOURCE_DIR}/docs/example/main.cpp)
target_link_libraries(example PRIVATE shardkit)
