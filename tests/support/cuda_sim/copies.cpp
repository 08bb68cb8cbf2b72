// SPDX-License-Identifier: Apache-2.0
// Simulates copies, fills, and the values that streams write and wait for.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "support/cuda_sim/view.hpp"

namespace cuda_sim {
namespace {

using Kind = Range::Kind;

constexpr std::uint64_t each_byte = 0x0101'0101'0101'0101;
std::uint64_t values_written = 0;

TOUCHES_SHARED_MEMORY void transfer(std::uint8_t* to, const std::uint8_t* from, std::size_t size,
                                    std::uint8_t mask) {
  using Word [[gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
  std::size_t i = 0;
  for (; i + 8 <= size; i += 8) {
    *reinterpret_cast<Word*>(to + i) = *reinterpret_cast<const Word*>(from + i) ^ mask * each_byte;
  }
  for (; i < size; ++i) to[i] = from[i] ^ mask;
}

void transfer(const View& to, const View& from) {
  auto source = from.pieces.begin();
  std::size_t taken = 0;
  for (const Piece& target : to.pieces) {
    for (std::size_t given = 0; given < target.size;) {
      const std::size_t part = std::min(target.size - given, source->size - taken);
      transfer(target.data + given, source->data + taken, part, target.mask ^ source->mask);
      given += part;
      taken += part;
      if (taken == source->size) ++source, taken = 0;
    }
  }
}

TOUCHES_SHARED_MEMORY void repeat(std::uint8_t* to, std::size_t size, std::uint32_t word) {
  for (std::size_t i = 0; i < size; ++i) to[i] = static_cast<std::uint8_t>(word >> i % 4 * 8);
}

enum class Side { host, device, either };
enum class Returns { at_once, when_done };

View pageable(const void* data, std::size_t size) {
  return {{{nullptr, static_cast<std::uint8_t*>(const_cast<void*>(data)), size, 0}}};
}

bool is_pageable(const View& view) { return view.pieces.front().range == nullptr; }
bool is_on_host(const View& view) { return view.pieces.front().mask == 0; }

View end_of_copy(CUdeviceptr address, std::size_t size, Access access, Side side) {
  const Range* const range = range_at(address);
  if (range == nullptr) {
    expect(side != Side::device && address != 0 && !is_device_address(address));
    return pageable(reinterpret_cast<void*>(address), size);
  }
  expect(side != Side::host || !range->block);
  if (range->kind >= Kind::registered) require_same_pages(*range);
  const auto view = view_of(address, size, access, copy_engine);
  expect(view.has_value());
  return view.value();
}

// As on a real driver, a pageable source is read before the call returns, a pageable target makes
// the call wait, and a copy between devices never waits.
void copy(CUdeviceptr to, Side to_side, CUdeviceptr from, Side from_side, std::size_t size,
          CUstream handle, Returns returns) {
  const auto stream = find_stream(handle);
  if (size == 0) return;
  const View target = end_of_copy(to, size, Access::write, to_side);
  View source = end_of_copy(from, size, Access::read, from_side);
  std::shared_ptr<std::uint8_t[]> staged;
  if (is_pageable(source)) {
    staged.reset(new std::uint8_t[size]);
    std::memcpy(staged.get(), source.pieces.front().data, size);
    source = pageable(staged.get(), size);
  }
  enqueue(*stream, {&target, &source}, [target, source, staged] {
    transfer(target, source);
    return true;
  });
  const bool involves_host = is_on_host(target) || is_on_host(source);
  if (is_pageable(target) || (returns == Returns::when_done && involves_host)) finish(*stream);
}

void upload(CUdeviceptr to, const void* from, std::size_t size, CUstream stream, Returns returns) {
  copy(to, Side::device, reinterpret_cast<CUdeviceptr>(from), Side::host, size, stream, returns);
}

void download(void* to, CUdeviceptr from, std::size_t size, CUstream stream, Returns returns) {
  copy(reinterpret_cast<CUdeviceptr>(to), Side::host, from, Side::device, size, stream, returns);
}

template <typename Element>
void set(CUdeviceptr to, Element value, std::size_t count, CUstream handle) {
  const auto stream = find_stream(handle);
  if (count == 0) return;
  expect(to % sizeof value == 0);
  const View target = end_of_copy(to, count * sizeof value, Access::write, Side::device);
  const std::uint32_t word = sizeof value == 1 ? value * 0x0101'0101U : value;
  enqueue(*stream, {&target}, [=] {
    for (const Piece& piece : target.pieces)
      repeat(piece.data, piece.size, word ^ piece.mask * 0x0101'0101U);
    return true;
  });
}

// Queues `step(cell, mask)` for the word at `address`.
template <typename Word, typename Step>
void on_word(CUstream handle, CUdeviceptr address, Access access, Step step) {
  const auto stream = find_stream(handle);
  const auto view = view_of(address, sizeof(Word), access, stream->device);
  expect(address % sizeof(Word) == 0 && view && view->pieces.front().range->kind != Kind::managed);
  enqueue(*stream, {&view.value()}, [step, piece = view.value().pieces.front()]() mutable {
    return step(std::atomic_ref(*reinterpret_cast<Word*>(piece.data)),
                static_cast<Word>(piece.mask * each_byte));
  });
}

template <typename Word>
void write_value(CUstream stream, CUdeviceptr address, Word value) {
  on_word<Word>(stream, address, Access::write, [=](auto cell, Word mask) {
    cell = value ^ mask;
    ++values_written;
    return true;
  });
}

template <typename Word>
void wait_value(CUstream stream, CUdeviceptr address, Word value, unsigned flags) {
  const unsigned test = flags & ~unsigned{CU_STREAM_WAIT_VALUE_FLUSH};
  expect(test <= CU_STREAM_WAIT_VALUE_NOR);
  on_word<Word>(stream, address, Access::read,
                [=, looked = UINT64_MAX](auto cell, Word mask) mutable {
                  if (driver.switches.host_ends_waits == 0 && looked == values_written)
                    return false;
                  looked = values_written;
                  const Word found = cell ^ mask;
                  if (test == CU_STREAM_WAIT_VALUE_EQ) return found == value;
                  if (test == CU_STREAM_WAIT_VALUE_AND) return (found & value) != 0;
                  if (test == CU_STREAM_WAIT_VALUE_NOR) return ~(found | value) != 0;
                  return static_cast<std::make_signed_t<Word>>(found - value) >= 0;
                });
}

}  // namespace
}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return api(Needs::context, [&] {
    copy(to, Side::either, from, Side::either, size, nullptr, Returns::when_done);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(Needs::context,
             [&] { copy(to, Side::either, from, Side::either, size, stream, Returns::at_once); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return api(Needs::context, [&] {
    copy(to, Side::device, from, Side::device, size, nullptr, Returns::when_done);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(Needs::context,
             [&] { copy(to, Side::device, from, Side::device, size, stream, Returns::at_once); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return api(Needs::context, [&] { upload(to, from, size, nullptr, Returns::when_done); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return api(Needs::context, [&] { upload(to, from, size, stream, Returns::at_once); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return api(Needs::context, [&] { download(to, from, size, nullptr, Returns::when_done); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(Needs::context, [&] { download(to, from, size, stream, Returns::at_once); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return api(Needs::context, [&] { set(to, value, count, nullptr); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return api(Needs::context, [&] { set(to, value, count, stream); });
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return api(Needs::context, [&] { set(to, value, count, nullptr); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return api(Needs::context, [&] { set(to, value, count, stream); });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr at, cuuint32_t value,
                              unsigned /*flags*/) {
  return api(Needs::no_fault, [&] {
    if (const std::chrono::milliseconds stall{std::exchange(driver.switches.stall_write_ms, 0)};
        stall.count() != 0) {
      const auto end = std::chrono::steady_clock::now() + stall;
      wait_until([end] { return std::chrono::steady_clock::now() >= end; });
    }
    write_value(stream, at, value);
  });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr at, cuuint64_t value,
                              unsigned /*flags*/) {
  return api(Needs::no_fault, [&] { write_value(stream, at, value); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned flags) {
  return api(Needs::no_fault, [&] { wait_value(stream, at, value, flags); });
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags) {
  return api(Needs::no_fault, [&] { wait_value(stream, at, value, flags); });
}
