// SPDX-License-Identifier: Apache-2.0
// These helpers share memory and events through the bare driver, for tests of the driver itself.
// Handles travel as strings.
#pragma once

#include <cstring>
#include <initializer_list>
#include <string>

#include "support/child.hpp"
#include "support/gpu/gpu.hpp"

namespace tensorlease::test::gpu {

/// The size of every allocation in this file, and the usual VMM granularity.
inline constexpr std::size_t block = 2 * mib;
inline constexpr unsigned ipc_event = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;

template <typename T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename T>
T from_bytes(const std::string& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

std::string handle_of(CUdeviceptr address);
CUresult try_open(const std::string& handle, CUdeviceptr* address = nullptr);
CUdeviceptr open_memory(const std::string& handle);
CUevent open_event(const std::string& handle);

/// Returns a descriptor of the VMM chunk at `address`, or -1 if the driver refuses.
int export_chunk(CUdeviceptr address);
/// Imports and maps a chunk, without access.
CUdeviceptr map_chunk(int fd);
/// Gives device 0 access to a chunk.
void grant(CUdeviceptr address, CUmemAccess_flags flags);

std::uint64_t buffer_id(CUdeviceptr address);
std::uint8_t first_byte(CUdeviceptr address);
bool becomes_idle(const Stream& stream, std::chrono::milliseconds deadline);

/// A mapping of a file in /dev/shm that has no name. It stays mapped.
struct SharedPages {
  explicit SharedPages(std::size_t bytes = block);

  /// Registers the mapping, and returns its device address.
  [[nodiscard]] CUdeviceptr pin() const;
  /// Punches out the first page of the mapping.
  void punch() const;

  Descriptor file;
  std::size_t size;
  char* data;
};

/// A process with a block and a VMM chunk that hold pattern 1, an event and a stream. It answers:
///
///   handle, address, event     the block's handle and address, and the event's handle
///   small                      the handle of a new allocation of 4 KiB that holds pattern 1
///   close gate, open gate      holds up its stream, and lets it go on
///   write, record              queues pattern 2 for the block, or a record of the event
///   reallocate, destroy event
///   set NAME                   turns on a switch, if the driver is the simulation
///   exit                       ends it at once, with nothing freed
class Exporter {
 public:
  Exporter();

  std::string ask(std::string_view order) { return process_.ask(order); }
  void tell(std::initializer_list<const char*> orders);
  /// Returns a new descriptor of the exporter's VMM chunk, which an exec inherits.
  int chunk();
  void kill() { process_.kill(); }
  void join() { process_.join(); }

 private:
  Descriptor socket_;
  Child process_;
};

}  // namespace tensorlease::test::gpu
