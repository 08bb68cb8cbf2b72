// SPDX-License-Identifier: Apache-2.0
// Describes a device as an H100, in the layouts that cudaDeviceProp has in CUDA 12 and in CUDA 13.
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstring>

#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

namespace {

// Both layouts start with these fields.
struct LeadingProperties {
  std::array<char, 256> name{};
  CUuuid uuid{};
  std::array<char, 12> windows_id{};
  std::size_t memory = 0;
  std::size_t shared_memory_per_block = 48 << 10;
  int registers_per_block = 1 << 16;
  int warp_size = 32;
  std::size_t max_pitch = INT32_MAX;
  int max_threads_per_block = 1024;
  std::array<int, 3> max_block{1024, 1024, 64};
  std::array<int, 3> max_grid{INT32_MAX, 65535, 65535};
};

// A layout has the structure's size, and the offsets of the later fields that torch reads.
struct Layout {
  std::size_t size;
  std::size_t major;
  std::size_t multiprocessors;
  std::size_t pci_bus;
  std::size_t threads_per_multiprocessor;
  std::size_t blocks_per_multiprocessor;
};

constexpr Layout cuda_12{1032, 360, 388, 584, 624, 712};
constexpr Layout cuda_13{1008, 360, 384, 568, 604, 688};

// The first byte of a simulated device's UUID is 0x11 times its number in the machine plus one.
int pci_bus(const CUuuid& uuid) { return uuid.bytes[0] & 0xF; }

CUuuid uuid_of(int device) {
  CUuuid uuid{};
  DRIVER(cuDeviceGetUuid_v2, &uuid, device);
  return uuid;
}

void describe_device(std::byte* properties, const Layout& layout, int device) {
  LeadingProperties leading{.uuid = uuid_of(device)};
  DRIVER(cuDeviceGetName, leading.name.data(), leading.name.size(), device);
  DRIVER(cuDeviceTotalMem, &leading.memory, device);
  int major = 0;
  DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);

  std::memset(properties, 0, layout.size);
  std::memcpy(properties, &leading, sizeof leading);
  const auto put = [&](std::size_t at, int value) {
    std::memcpy(properties + at, &value, sizeof value);
  };
  put(layout.major, major);
  put(layout.multiprocessors, 132);
  put(layout.pci_bus, pci_bus(leading.uuid));
  put(layout.threads_per_multiprocessor, 2048);
  put(layout.blocks_per_multiprocessor, 32);
}

}  // namespace

extern "C" {

CUresult cudaGetDeviceProperties(std::byte* properties, int device) {
  return api(Needs::init, [&] { describe_device(properties, cuda_13, device); });
}

CUresult cudaGetDeviceProperties_v2(std::byte* properties, int device) {
  return api(Needs::init, [&] { describe_device(properties, cuda_12, device); });
}

CUresult cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return api(Needs::init,
             [&] { std::snprintf(text, size, "0000:%02X:00.0", pci_bus(uuid_of(device))); });
}
}
