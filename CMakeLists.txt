cmake_minimum_required(VERSION 3.25)
project(
  shardkit
  VERSION 0.3.0
  DESCRIPTION "Inspect, validate, diff, reshard and convert PyTorch checkpoints"
  LANGUAGES C CXX)
set(SHARDKIT_DATE 2027-01-02) # of the version above, for the man pages

option(SHARDKIT_TESTS "Build the tests" OFF)
option(SHARDKIT_FUZZ "Build the fuzz targets with libFuzzer; needs clang" OFF)
option(SHARDKIT_S3 "Read and write S3, if libcurl and pugixml are found" ON)
option(SHARDKIT_MPI "Build shardkit-mpi, if MPI is found" ON)
option(SHARDKIT_PORTABLE "Link all but glibc statically, without MPI" OFF)
set(SHARDKIT_NOTICES "" CACHE PATH "A folder with the licences of libraries that are linked statically")
set(SHARDKIT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Designated initializers leave fields to their defaults on purpose.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports these inside std::string and std::optional where there is no fault.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # It takes a pickle::Value, which is only a handle, for the owner of the items that it returns.
  add_compile_options(-Wno-dangling-reference)
  # With this, GCC 15 makes the kernels' sums five times slower.
  add_compile_options(-fno-loop-unroll-and-jam)
endif()
# A fused multiply-add rounds differently, and only some processors have it.
add_compile_options(-ffp-contract=off)
if(SHARDKIT_SANITIZE)
  add_compile_options(-fsanitize=${SHARDKIT_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SHARDKIT_SANITIZE})
endif()
if(SHARDKIT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# Adds every source beneath FOLDERS to `target`, apart from those that match an EXCLUDE
# pattern. In a unity build each folder is one batch, so a change rebuilds just its own folder.
function(shardkit_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;EXCLUDE")
  list(TRANSFORM arg_FOLDERS APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  foreach(pattern IN LISTS arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${pattern}")
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} batch)
    target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/${source})
    set_source_files_properties(${PROJECT_SOURCE_DIR}/${source} TARGET_DIRECTORY ${target}
                                PROPERTIES UNITY_GROUP ${batch})
  endforeach()
endfunction()

# A wheel has the program and its manual, but not the library.
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR ${SKBUILD_SCRIPTS_DIR})
  set(CMAKE_INSTALL_DATAROOTDIR ${SKBUILD_DATA_DIR}/share)
endif()
# Without this, an installed program would not find the libraries of a conda environment.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
include(GNUInstallDirs)
add_subdirectory(lib)
add_subdirectory(formats)
add_subdirectory(cli)
if(SHARDKIT_TESTS OR SHARDKIT_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()

install(DIRECTORY man/ DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 FILES_MATCHING PATTERN "*.1")
install(FILES man/shardkit-layout.5 man/shardkit-mapping.5
        DESTINATION ${CMAKE_INSTALL_MANDIR}/man5)
set(data ${CMAKE_INSTALL_DATADIR})
install(FILES completions/shardkit.bash DESTINATION ${data}/bash-completion/completions RENAME shardkit)
install(FILES completions/shardkit.zsh DESTINATION ${data}/zsh/vendor-completions RENAME _shardkit)
install(FILES completions/shardkit.fish DESTINATION ${data}/fish/vendor_completions.d)
install(FILES README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
if(SHARDKIT_NOTICES)
  install(DIRECTORY ${SHARDKIT_NOTICES}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/notices)
endif()

set(CPACK_PACKAGE_CONTACT "shardkit maintainers")
set(CPACK_PACKAGE_DESCRIPTION
    "Reads DCP, safetensors, torch.save, rank files and DeepSpeed ZeRO checkpoints\nwith no Python, no GPU and little memory.")
set(CPACK_STRIP_FILES ON)
set(CPACK_GENERATOR DEB)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION utils)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
# For shardkit-mpi, and for programs that link the library.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "openmpi-bin, libcurl4-openssl-dev, libdeflate-dev, libfmt-dev, libpcre2-dev, libpugixml-dev, libssl-dev, libyaml-dev, libzstd-dev, pkg-config, zlib1g-dev")
include(CPack)
