add_library(tensorlease_proto OBJECT)
foreach(name IN ITEMS control metadata)
  add_custom_command(OUTPUT ${name}.pb.cc ${name}.pb.h
    COMMAND ${Protobuf_PROTOC_EXECUTABLE} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${name}.proto
    DEPENDS ${name}.proto ${Protobuf_PROTOC_EXECUTABLE}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
  target_sources(tensorlease_proto PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc)
endforeach()
target_include_directories(tensorlease_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(tensorlease_proto PRIVATE -w)
target_link_libraries(tensorlease_proto PUBLIC protobuf::libprotobuf-lite)
