add_library(tensorlease_core OBJECT
  src/allocator.cpp
  src/census.cpp
  src/dtype.cpp
  src/fork_gate.cpp
  src/headroom.cpp
  src/heap.cpp
  src/holds.cpp
  src/keepers.cpp
  src/limbo.cpp
  src/machine.cpp
  src/mapping.cpp
  src/member.cpp
  src/pages.cpp
  src/region.cpp
  src/registry.cpp
  src/roster.cpp
  src/shape.cpp
  src/storage.cpp
  src/tensor.cpp
  src/text.cpp
  src/transaction.cpp
  src/wait.cpp)
target_include_directories(tensorlease_core PUBLIC include src)
target_compile_options(tensorlease_core PRIVATE -fno-semantic-interposition)
target_link_libraries(tensorlease_core PUBLIC Threads::Threads PRIVATE Boost::headers)
