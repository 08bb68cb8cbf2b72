// SPDX-License-Identifier: Apache-2.0
// This file resolves addresses to views, and queues work that uses them.
#include "support/cuda_sim/view.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "support/cuda_sim/control.hpp"

namespace cuda_sim {
namespace {

namespace sim = tensorlease::test::sim;
using Kind = Range::Kind;

bool allows(const Range& range, Access access, int device) {
  const unsigned devices = access == Access::read ? range.readers : range.writers;
  if (device == copy_engine) return devices != 0;
  if (range.kind == Kind::registered) return false;
  const unsigned peers = range.kind == Kind::legacy ? driver.contexts.at(device).peers : 0;
  return (devices & (bit(device) | peers)) != 0;
}

void lose_if_orphaned(const Range& range) {
  const auto survives =
      range.kind == Kind::vmm ? driver.switches.vmm_survives : driver.switches.legacy_survives;
  if (survives == 0 && range.block && !alive(range.block->header().creator)) {
    range.block->poison(0, range.block->size());
  }
}

// Puts a write on record until the result is destroyed. A block records only so many at a time.
std::shared_ptr<void> announce(const Piece& piece) {
  if (piece.range == nullptr || !piece.range->block) return nullptr;
  const Block& block = *piece.range->block;
  for (QueuedWrite& write : block.header().writes) {
    if (pid_t nobody = 0; !write.writer.compare_exchange_strong(nobody, driver.pid)) continue;
    write.offset = piece.data - block.data();
    write.size = piece.size;
    write.due = 0;
    return {&write, [](QueuedWrite* done) { done->writer = 0; }};
  }
  return nullptr;
}

}  // namespace

std::optional<View> view_of(CUdeviceptr address, std::size_t size, Access access, int device) {
  View view{{}, access == Access::write};
  while (size > 0) {
    const Range* const range = range_at(address);
    if (range == nullptr || !allows(*range, access, device)) return std::nullopt;
    const std::size_t offset = address - range->base;
    const std::size_t part = std::min(size, range->size - offset);
    if (part < size && range->kind != Kind::vmm) return std::nullopt;
    lose_if_orphaned(*range);
    view.pieces.push_back(
        {range, range->data + offset, part, range->block ? sim::poison : std::uint8_t{0}});
    address += part;
    size -= part;
  }
  return view;
}

void enqueue(Stream& stream, std::initializer_list<const View*> views, std::function<bool()> step) {
  Work work{std::move(step)};
  for (const View* view : views) {
    for (const Piece& piece : view->pieces) {
      work.uses.push_back(piece.range);
      if (view->written && driver.switches.late_writes_ms > 0) {
        work.step = [inner = std::move(work.step), record = announce(piece)] { return inner(); };
      }
    }
  }
  enqueue(stream, std::move(work));
}

void land_late_writes() {
  const std::int64_t now =
      std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  for (const auto& [base, range] : ranges()) {
    if (!range.block) continue;
    for (QueuedWrite& write : range.block->header().writes) {
      pid_t writer = write.writer;
      if (writer == 0 || writer == driver.pid || alive(writer)) continue;
      if (write.due == 0) write.due = now + driver.switches.late_writes_ms;
      std::uint8_t* const data = range.block->data() + write.offset;
      const std::size_t size = write.size;
      if (now >= write.due && write.writer.compare_exchange_strong(writer, 0)) {
        std::memset(data, sim::late_byte ^ sim::poison, size);
      }
    }
  }
}

}  // namespace cuda_sim
