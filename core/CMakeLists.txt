file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
tensorlease_add_layer(core tensorlease/core/member.hpp ${sources})
target_link_libraries(tensorlease_core PUBLIC Threads::Threads Boost::headers)
target_include_directories(tensorlease_core SYSTEM PRIVATE ../third_party)
