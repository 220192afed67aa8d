# Each target is a function, so that the unit tests can run them on their seeds and past findings.
add_library(fuzz_targets STATIC condensing.cpp mapping.cpp targets.cpp writers.cpp)
target_link_libraries(fuzz_targets PUBLIC shardkit shardkit_internals)

if(SHARDKIT_FUZZ)
  add_executable(shardkit-fuzz main.cpp)
  target_link_libraries(shardkit-fuzz PRIVATE fuzz_targets)
  target_link_options(shardkit-fuzz PRIVATE -fsanitize=fuzzer)
else()
  # Compiled all the same, so that it stays in step and is linted.
  add_library(fuzz_main OBJECT main.cpp)
  target_link_libraries(fuzz_main PRIVATE fuzz_targets)
endif()
