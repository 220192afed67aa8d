shardkit_add_sources(shardkit FOLDERS .)

# The frameworks' profiles, the model families and the tables of transformers are data, and are built
# in so that the program needs no file beside it.
foreach(folder frameworks mappings transformers)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  foreach(file IN LISTS files)
    cmake_path(GET file STEM name)
    file(READ ${file} text)
    string(APPEND ${folder}_rows "      BuiltInFile{\"${name}\", R\"json(${text})json\"sv},\n")
  endforeach()
  install(FILES ${files} DESTINATION ${CMAKE_INSTALL_DATADIR}/shardkit/${folder})
endforeach()
configure_file(built_in_files.cpp.in built_in_files.cpp @ONLY)
target_sources(shardkit PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/built_in_files.cpp)
# The standard promises only literals of 64 KiB, and GCC and Clang take any.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/built_in_files.cpp TARGET_DIRECTORY shardkit
                            PROPERTIES COMPILE_OPTIONS -Wno-overlength-strings)
