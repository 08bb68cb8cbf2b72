# SPDX-License-Identifier: Apache-2.0
tensorlease_add_test(cuda_absent_test SOURCES absent_test.cpp LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_absent_test PRIVATE HAS_CUDA=$<BOOL:${TENSORLEASE_HAS_CUDA}>)
tensorlease_add_test(fd_store_test INTERNAL SOURCES fd_store_test.cpp)

if(TENSORLEASE_HAS_CUDA)
  tensorlease_add_gpu_test(cuda_test SOURCES
    cache_test.cpp failure_test.cpp guard_test.cpp interference_test.cpp ordering_test.cpp
    pipeline_test.cpp sharing_test.cpp)
  if(TARGET tensorlease_cli)
    tensorlease_add_gpu_run(GpuCommand.DoctorTriesEachGpu tensorlease_cli doctor)
    set_tests_properties(GpuCommand.DoctorTriesEachGpu PROPERTIES
      PASS_REGULAR_EXPRESSION "ok +GPU: 0 is .*read it back" FAIL_REGULAR_EXPRESSION "failure")
    tensorlease_add_gpu_run(GpuCommand.AStormLosesNothing tensorlease_cli
      stress --cuda --seconds 4 --seed 1 --producers 2 --forwarders 1 --consumers 2
      --patience 30 --max-recovery 10)
    set_tests_properties(GpuCommand.AStormLosesNothing PROPERTIES
      FAIL_REGULAR_EXPRESSION "gpu_checks +0\n")
  endif()
  if(TARGET gpu_example)
    tensorlease_add_gpu_run(GpuExample.TwoConsumersReadWhatAKernelWrote gpu_example)
  endif()
endif()
