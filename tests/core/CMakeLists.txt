# SPDX-License-Identifier: Apache-2.0
tensorlease_add_test(core_test SOURCES
  cgroup_test.cpp exhaustion_test.cpp fork_test.cpp holds_test.cpp liveness_test.cpp memory_test.cpp
  sandbox_test.cpp scale_test.cpp tensor_test.cpp)
