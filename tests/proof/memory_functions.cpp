// SPDX-License-Identifier: Apache-2.0
// Replaces libc's memory functions with ones that take the same path at any address. In libc they
// branch on alignment and on page boundaries, and the heap differs from one replay to the next.
#include "proof/memory_functions.hpp"

#include <dlfcn.h>

#include <cstdint>

namespace {

using Byte = unsigned char;
using Word [[gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
// Loops over blocks are unrolled, as in libc, so that a cache's scenario leaves none of them out.
using Block [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]] = Byte;

// A fill above this size is one string instruction, as in libc, and so one step.
constexpr std::size_t long_fill = 2048;

std::uintptr_t mapping_start = 0;
std::size_t mapping_size = SIZE_MAX;
int (*libc_memcmp)(const void*, const void*, std::size_t) = nullptr;
void* (*libc_memmove)(void*, const void*, std::size_t) = nullptr;
void* (*libc_memset)(void*, int, std::size_t) = nullptr;

bool is_outside(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) - mapping_start >= mapping_size;
}

}  // namespace

void tensorlease::test::replace_memory_functions_only_in(const void* mapping, std::size_t size) {
  libc_memcmp = reinterpret_cast<decltype(libc_memcmp)>(dlsym(RTLD_NEXT, "memcmp"));
  libc_memmove = reinterpret_cast<decltype(libc_memmove)>(dlsym(RTLD_NEXT, "memmove"));
  libc_memset = reinterpret_cast<decltype(libc_memset)>(dlsym(RTLD_NEXT, "memset"));
  mapping_start = reinterpret_cast<std::uintptr_t>(mapping);
  mapping_size = size;
}

#pragma GCC visibility push(default)
extern "C" {

int memcmp(const void* left, const void* right, std::size_t size) noexcept {
  if (is_outside(left) && is_outside(right)) return libc_memcmp(left, right, size);
  const auto* a = static_cast<const Byte*>(left);
  const auto* b = static_cast<const Byte*>(right);
  std::size_t at = 0;
  while (size - at >= sizeof(Word) &&
         *reinterpret_cast<const Word*>(a + at) == *reinterpret_cast<const Word*>(b + at)) {
    at += sizeof(Word);
  }
  for (; at < size; ++at) {
    if (const int difference = a[at] - b[at]) return difference;
  }
  return 0;
}

void* memmove(void* target, const void* source, std::size_t size) noexcept {
  if (is_outside(target) && is_outside(source)) return libc_memmove(target, source, size);
  auto* to = static_cast<Byte*>(target);
  const auto* from = static_cast<const Byte*>(source);
  // A target that starts inside the source is written from its end.
  if (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from) < size) {
    while (size-- != 0) to[size] = from[size];
    return target;
  }
  std::size_t at = 0;
#pragma GCC unroll 8
  for (; size - at >= sizeof(Block); at += sizeof(Block)) {
    *reinterpret_cast<Block*>(to + at) = *reinterpret_cast<const Block*>(from + at);
  }
  for (; at < size; ++at) to[at] = from[at];
  return target;
}

void* memcpy(void* target, const void* source, std::size_t size) noexcept {
  return memmove(target, source, size);
}

void* memset(void* target, int value, std::size_t size) noexcept {
  if (is_outside(target)) return libc_memset(target, value, size);
  auto* to = static_cast<Byte*>(target);
  const auto byte = static_cast<Byte>(value);
  if (size > long_fill) {
    asm volatile("rep stosb" : "+D"(to), "+c"(size) : "a"(byte) : "memory");
    return target;
  }
  std::size_t at = 0;
#pragma GCC unroll 8
  for (; size - at >= sizeof(Block); at += sizeof(Block)) {
    *reinterpret_cast<Block*>(to + at) = Block{} + byte;
  }
  for (; at < size; ++at) to[at] = byte;
  return target;
}

}  // extern "C"
#pragma GCC visibility pop
