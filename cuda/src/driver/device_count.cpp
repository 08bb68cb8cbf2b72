// SPDX-License-Identifier: Apache-2.0
// Counts devices without initialising CUDA, since no child forked after that could use CUDA.
#include <dlfcn.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "driver/driver.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease {

namespace {

// Returns the UUIDs of the machine's devices. They come from NVML, a library that ships with the
// driver and whose calls return 0 on success.
std::vector<std::string> installed_devices() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  const auto succeeds = [library]<typename... Args>(const char* name, Args... args) {
    const auto call = reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
    return call != nullptr && call(args...) == 0;
  };
  std::vector<std::string> uuids;
  if (library == nullptr || !succeeds("nvmlInit_v2")) return uuids;
  unsigned count = 0;
  succeeds("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    std::array<char, 96> uuid{};
    if (succeeds("nvmlDeviceGetHandleByIndex_v2", index, &device) &&
        succeeds("nvmlDeviceGetUUID", device, uuid.data(), unsigned{uuid.size()})) {
      uuids.emplace_back(uuid.data());
    }
  }
  succeeds("nvmlShutdown");
  return uuids;
}

// Counts the devices in a value of CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first
// entry that names no device, and selects nothing if it names a device twice.
int count_visible(const std::string& list, const std::vector<std::string>& uuids) {
  std::vector<std::size_t> chosen;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    if (entry.starts_with("MIG-") && !uuids.empty()) return std::max<int>(1, int(chosen.size()));
    std::size_t index = uuids.size();
    if (entry.starts_with("GPU-")) {
      const auto matches = [&entry](const std::string& uuid) { return uuid.starts_with(entry); };
      if (std::ranges::count_if(uuids, matches) != 1) break;
      index = std::ranges::find_if(uuids, matches) - uuids.begin();
    } else {
      std::from_chars(entry.data(), entry.data() + entry.size(), index);
    }
    if (index >= uuids.size()) break;
    if (std::ranges::count(chosen, index) != 0) return 0;
    chosen.push_back(index);
  }
  return static_cast<int>(chosen.size());
}

}  // namespace

int cuda::device_count() {
  if (detail::is_forked_from_cuda()) return 0;
  try {
    int count = 0;
    // This call succeeds only if CUDA has been initialised already.
    if (detail::load_driver().get_device_count.attempt(&count) == CUDA_SUCCESS) return count;
  } catch (const Error&) {
    return 0;
  }
  const std::vector<std::string> uuids = installed_devices();
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list != nullptr ? count_visible(list, uuids) : static_cast<int>(uuids.size());
}

}  // namespace tensorlease
