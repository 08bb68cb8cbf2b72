add_library(tensorlease_ipc OBJECT
  src/address.cpp
  src/catalog.cpp
  src/catalog_state.cpp
  src/control_client.cpp
  src/control_server.cpp
  src/domain.cpp
  src/domain_state.cpp
  src/frame.cpp
  src/log.cpp
  src/message.cpp
  src/metadata.cpp
  src/parcel.cpp
  src/peer_user.cpp
  src/queue.cpp
  src/queue_state.cpp
  src/returned_messages.cpp
  src/ring.cpp
  src/status.cpp
  src/stream_end.cpp
  src/subscriber.cpp
  src/ticket.cpp
  src/topic.cpp
  src/topic_state.cpp
  src/vault.cpp)
target_include_directories(tensorlease_ipc PUBLIC include src)
target_compile_options(tensorlease_ipc PRIVATE -fno-semantic-interposition)
target_link_libraries(tensorlease_ipc
  PUBLIC tensorlease_core tensorlease_proto
  PRIVATE Boost::headers)
