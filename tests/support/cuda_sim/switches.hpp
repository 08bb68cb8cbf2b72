// SPDX-License-Identifier: Apache-2.0
// Where real drivers differ, or their behaviour is not known, the simulation has a switch.
#pragma once

// X(name, default)
#define CUDA_SIM_SWITCHES(X)                                                                 \
  /* The machine. The first two are read by cuInit. */                                       \
  X(devices, 2)                                                                              \
  X(driver_version, 13000)                                                                   \
  X(memory_mib, 4096) /* what one process may allocate on one device */                      \
  X(peer_access, 1)                                                                          \
  X(vmm, 1)                                                                                  \
  X(fabric, 0) /* 1: fabric handles work, as on a machine with an IMEX channel */            \
  X(granularity_kib, 2048)                                                                   \
  X(max_ipc_events, 22000)                                                                   \
  X(read_only_register, 1)                                                                   \
  X(register_shared, 1) /* 0: shared mappings cannot be registered */                        \
  /* Streams. */                                                                             \
  X(paused, 0)                                                                               \
  X(blocking_free, 1)   /* 0: free, close and unregister abort instead of waiting */         \
  X(lazy_loading, 1)    /* 0: a kernel's first launch does not wait for queued work */       \
  X(host_ends_waits, 1) /* 0: a value wait sees only what this process's streams write */    \
  X(late_writes_ms, 0)  /* a dead process's queued writes land this late; set it in both */  \
  X(stall_write_ms, 0)  /* the next 32-bit value write takes this long to be queued */       \
  /* Sharing. */                                                                             \
  X(second_open, 1)      /* 0: opening a memory handle that is open gives 208 */             \
  X(stale_overlap, 1)    /* 0: no 208 for an import that overlaps a freed one */             \
  X(free_imported, 0)    /* 1: freeing what another process has open does not abort */       \
  X(export_any, 0)       /* 1: exporting host or imported memory gives an unusable handle */ \
  X(reexport_vmm, 0)     /* 1: imported VMM memory can be exported again */                  \
  X(chunk_buffer_ids, 1) /* 0: all the chunks in a reservation have one buffer ID */         \
  X(replaced_pages, 0)   /* 1: a registration whose pages were replaced does not abort */    \
  /* After a process's death. */                                                             \
  X(uvm_holds_memory, 1) /* 0: its address space ends even if a forked child lives */        \
  /* After an exporter's death. */                                                           \
  X(legacy_survives, 1)   /* 0: its legacy imports read as poison */                         \
  X(vmm_survives, 1)      /* 0: its VMM mappings read as poison, and imports fail */         \
  X(dead_open_error, 400) /* what opening its memory or event handles gives */               \
  X(dead_event, 0)        /* its pending event: 0 never completes, 1 completes, 2 gives 700 */
