// SPDX-License-Identifier: Apache-2.0
// This file has the kernels that tests use. A real driver compiles the PTX, and the simulation
// recognises each kernel by the name of its entry.
//
//   fill(u8* data, u64 size, u32 seed)               data[i] = pattern(seed, i)
//   check(u8* data, u64 size, u32 seed, u64* wrong)  adds the number of bytes that differ
//   sum(u8* data, u64 size, u64* total)              adds every byte
//   hold(u32* flag, u64 nanoseconds)                 runs until *flag is not 0, or for that long
//
// The first three suit any one-dimensional grid. `hold` wants one thread, and takes a null flag.
#pragma once

#include <cstdint>

namespace tensorlease::test::gpu {

constexpr std::uint8_t pattern(std::uint32_t seed, std::uint64_t index) {
  const std::uint32_t mixed = static_cast<std::uint32_t>(index) * 0x9E3779B1U + seed * 0x85EBCA6BU;
  return static_cast<std::uint8_t>((mixed ^ (mixed >> 15)) * 0xC2B2AE35U >> 24);
}

inline constexpr const char* kernels_ptx = R"ptx(
.version 6.3
.target sm_52
.address_size 64

.func (.reg .u64 index) first_index() {
  .reg .u32 block, width, thread;
  mov.u32 block, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 thread, %tid.x;
  cvt.u64.u32 index, thread;
  mad.wide.u32 index, block, width, index;
  ret;
}

.func (.reg .u64 count) thread_count() {
  .reg .u32 blocks, width;
  mov.u32 blocks, %nctaid.x;
  mov.u32 width, %ntid.x;
  mul.wide.u32 count, blocks, width;
  ret;
}

.func (.reg .u32 value) pattern(.reg .u32 seed, .reg .u64 index) {
  .reg .u32 other;
  cvt.u32.u64 value, index;
  mul.lo.u32 other, seed, 0x85EBCA6B;
  mad.lo.u32 value, value, 0x9E3779B1, other;
  shr.u32 other, value, 15;
  xor.b32 value, value, other;
  mul.lo.u32 value, value, 0xC2B2AE35;
  shr.u32 value, value, 24;
  ret;
}

.visible .entry fill(.param .u64 p_data, .param .u64 p_size, .param .u32 p_seed) {
  .reg .u64 data, size, index, stride, at;
  .reg .u32 seed, value;
  .reg .pred over;
  ld.param.u64 data, [p_data];
  ld.param.u64 size, [p_size];
  ld.param.u32 seed, [p_seed];
  call (index), first_index, ();
  call (stride), thread_count, ();
next:
  setp.ge.u64 over, index, size;
  @over ret;
  call (value), pattern, (seed, index);
  add.u64 at, data, index;
  st.global.u8 [at], value;
  add.u64 index, index, stride;
  bra next;
}

.visible .entry check(.param .u64 p_data, .param .u64 p_size, .param .u32 p_seed,
                      .param .u64 p_wrong) {
  .reg .u64 data, size, wrong, index, stride, at, count;
  .reg .u32 seed, value, found;
  .reg .pred over, differs;
  ld.param.u64 data, [p_data];
  ld.param.u64 size, [p_size];
  ld.param.u32 seed, [p_seed];
  ld.param.u64 wrong, [p_wrong];
  mov.u64 count, 0;
  call (index), first_index, ();
  call (stride), thread_count, ();
next:
  setp.ge.u64 over, index, size;
  @over bra done;
  call (value), pattern, (seed, index);
  add.u64 at, data, index;
  ld.global.u8 found, [at];
  setp.ne.u32 differs, found, value;
  @differs add.u64 count, count, 1;
  add.u64 index, index, stride;
  bra next;
done:
  setp.ne.u64 differs, count, 0;
  @differs red.global.add.u64 [wrong], count;
  ret;
}

.visible .entry sum(.param .u64 p_data, .param .u64 p_size, .param .u64 p_total) {
  .reg .u64 data, size, total, index, stride, at, found, part;
  .reg .pred over;
  ld.param.u64 data, [p_data];
  ld.param.u64 size, [p_size];
  ld.param.u64 total, [p_total];
  mov.u64 part, 0;
  call (index), first_index, ();
  call (stride), thread_count, ();
next:
  setp.ge.u64 over, index, size;
  @over bra done;
  add.u64 at, data, index;
  ld.global.u8 found, [at];
  add.u64 part, part, found;
  add.u64 index, index, stride;
  bra next;
done:
  red.global.add.u64 [total], part;
  ret;
}

.visible .entry hold(.param .u64 p_flag, .param .u64 p_nanoseconds) {
  .reg .u64 flag, end, now;
  .reg .u32 value;
  .reg .pred flagged, over;
  ld.param.u64 flag, [p_flag];
  ld.param.u64 end, [p_nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
  mov.u32 value, 0;
  setp.ne.u64 flagged, flag, 0;
next:
  @flagged ld.volatile.global.u32 value, [flag];
  setp.ne.u32 over, value, 0;
  @over ret;
  mov.u64 now, %globaltimer;
  setp.lt.u64 over, now, end;
  @over bra next;
  ret;
}
)ptx";

}  // namespace tensorlease::test::gpu
