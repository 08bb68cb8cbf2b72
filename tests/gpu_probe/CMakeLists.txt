# SPDX-License-Identifier: Apache-2.0
add_executable(gpu-probe forks.cpp main.cpp questions.cpp stalls.cpp)
target_link_libraries(gpu-probe PRIVATE tensorlease_gpu_sharing)
add_executable(sandboxed sandboxed.cpp)
target_link_libraries(sandboxed PRIVATE tensorlease_test_support)

# The probe must tell the simulation's behaviours apart, or its findings on hardware mean nothing.
function(add_probe_test name switches questions)
  add_test(NAME SimulatedProbe.${name}
    COMMAND ${TENSORLEASE_WITH_GPU} --simulated ${CMAKE_CROSSCOMPILING_EMULATOR}
      ${launcher} $<TARGET_FILE:gpu-probe> ${questions})
  list(JOIN ARGN ".*" findings)
  set_tests_properties(SimulatedProbe.${name} PROPERTIES LABELS "cpu;slow" TIMEOUT 120
    ENVIRONMENT "CUDA_SIM=${switches}" PASS_REGULAR_EXPRESSION "${findings}"
    FAIL_REGULAR_EXPRESSION "COULD NOT PROBE|HANGS OR CRASHES|Failure|Sanitizer")
endfunction()

add_probe_test(FindsTheDefaults "" ""
  "VMM mapping: intact" "legacy import: intact" "waits for it: still waits" "closed: not seen"
  "closing it: waits" "stale import: CUDA_ERROR_ALREADY_MAPPED" "recorded: 22000, then"
  "CPU: ends the wait" "different IDs: yes" "exported again: no" "device's block: intact"
  "cuMemFree: waits[^:]*: are blocked" "first launch: waits[^:]*: are blocked"
  "second launch: does not wait[^:]*: go on" "ordinary child[^:]*: works[^:]*: lasts[^:]*: ends"
  "without nvidia-uvm[^:]*: works[^:]*: ends" "cuEventRecord: the capture survives"
  "cuCtxRecordEvent: the capture is invalidated" "130 streams, one busy: [0-9]")
set(switches vmm_survives=0 legacy_survives=0 dead_event=1 late_writes_ms=150 blocking_free=0
  stale_overlap=0 host_ends_waits=0 chunk_buffer_ids=0 reexport_vmm=1 devices=1 lazy_loading=0
  uvm_holds_memory=0)
list(JOIN switches "," switches)
add_probe_test(FindsTheAlternatives ${switches} "1;2;3;4;5;7;8;10;11;12"
  "VMM mapping: changed" "legacy import: changed" "waits for it: goes on" "closed: SEEN"
  "closing it: does not wait" "stale import: CUDA_SUCCESS" "CPU: does not end" "different IDs: no"
  "exported again: yes" "hidden device: not probed" "cuMemFree: does not wait[^:]*: go on"
  "first launch: does not wait" "ordinary child[^:]*: works[^:]*: ends")
set(launcher $<TARGET_FILE:sandboxed>)
add_probe_test(SaysWhatASandboxRefuses "" "3;9" "pidfd signalled: not probed" "9[.].*not probed")
