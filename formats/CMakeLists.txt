shardkit_add_sources(shardkit FOLDERS .)

# The model families are data, and are built in so that the program needs no file beside it.
file(GLOB mappings CONFIGURE_DEPENDS mappings/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${mappings})
set(MAPPING_ROWS "")
foreach(mapping IN LISTS mappings)
  cmake_path(GET mapping STEM name)
  file(READ ${mapping} text)
  string(APPEND MAPPING_ROWS "      BuiltInFile{\"${name}\", R\"json(${text})json\"},\n")
endforeach()
configure_file(models/built_in.cpp.in built_in_mappings.cpp @ONLY)
target_sources(shardkit PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/built_in_mappings.cpp)
install(FILES ${mappings} DESTINATION ${CMAKE_INSTALL_DATADIR}/shardkit/mappings)
