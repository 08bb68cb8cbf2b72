file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
tensorlease_add_layer(ipc tensorlease/ipc/domain_state.hpp ${sources})
target_link_libraries(tensorlease_ipc PUBLIC tensorlease_core tensorlease_proto Boost::headers)
