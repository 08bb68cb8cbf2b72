// SPDX-License-Identifier: Apache-2.0
// Registers and launches kernels. Each one becomes a function of its own in the simulated driver,
// which loads it lazily and orders it on its stream. It computes nothing, except that the kernel of
// `torch.cuda._sleep` takes its time.
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

struct Dim3 {
  unsigned x, y, z;
};

// These are the leading fields of cudaLaunchConfig_t.
struct LaunchConfig {
  Dim3 grid;
  Dim3 block;
  std::size_t shared_bytes;
  CUstream stream;
};

namespace {

constexpr auto invalid_configuration = static_cast<CUresult>(9);
constexpr double cycles_per_nanosecond = 1.5;

// A kernel is known by the address of its stub on the host.
struct Kernels {
  std::mutex mutex;
  std::set<const void*> sleeping;
  std::array<CUmodule, max_devices> modules{};
  std::map<std::pair<const void*, int>, CUfunction> functions;
};

// The object is never destroyed, because kernels may be launched during `exit`.
Kernels& kernels() {
  static Kernels& all = *new Kernels;
  return all;
}

// The arguments of a launch may launch kernels themselves, so the configurations nest.
thread_local std::array<LaunchConfig, 8> pushed;
thread_local std::size_t pushed_count = 0;

struct Loaded {
  CUfunction function;
  bool sleeps;
};

Loaded load(const void* stub, int device) {
  Kernels& all = kernels();
  const std::lock_guard lock(all.mutex);
  CUmodule& module = all.modules.at(device);
  if (module == nullptr) DRIVER(cuModuleLoadData, &module, ".version .entry idle( .entry hold(");
  const bool sleeps = all.sleeping.contains(stub);
  CUfunction& function = all.functions[{stub, device}];
  if (function == nullptr) DRIVER(cuModuleGetFunction, &function, module, sleeps ? "hold" : "idle");
  return {function, sleeps};
}

std::uint64_t volume(Dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

void launch(const void* stub, const LaunchConfig& config, void** arguments) {
  if (volume(config.grid) == 0 || volume(config.block) == 0 || volume(config.block) > 1024) {
    throw Failure{invalid_configuration};
  }
  const auto [function, sleeps] = load(stub, current_device());
  const std::int64_t cycles = sleeps ? *static_cast<const std::int64_t*>(arguments[0]) : 0;
  CUdeviceptr no_flag = 0;
  auto nanoseconds = static_cast<std::int64_t>(static_cast<double>(cycles) / cycles_per_nanosecond);
  std::array<void*, 2> parameters{&no_flag, &nanoseconds};
  DRIVER(cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, config.stream, parameters.data(), nullptr);
}

}  // namespace

extern "C" {

// The code that nvcc generates calls these functions when a library is loaded and unloaded.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void** /*binary*/) {}
void __cudaUnregisterFatBinary(void** /*binary*/) {}
void __cudaRegisterVar(void** /*binary*/) {}

void __cudaRegisterFunction(void** /*binary*/, const void* stub, const char* name) {
  if (std::strstr(name, "spin_kernel") == nullptr) return;
  const std::lock_guard lock(kernels().mutex);
  kernels().sleeping.insert(stub);
}

// It calls these for a launch in the <<<...>>> syntax.

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, std::size_t shared_bytes,
                                     CUstream stream) {
  pushed.at(pushed_count++) = {grid, block, shared_bytes, stream};
  return 0;
}

CUresult __cudaPopCallConfiguration(Dim3* grid, Dim3* block, std::size_t* shared_bytes,
                                    CUstream* stream) {
  const LaunchConfig& config = pushed.at(--pushed_count);
  *grid = config.grid;
  *block = config.block;
  *shared_bytes = config.shared_bytes;
  *stream = config.stream;
  return CUDA_SUCCESS;
}

CUresult __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return CUDA_SUCCESS;
}

CUresult cudaLaunchKernelExC(const LaunchConfig* config, const void* stub, void** arguments) {
  return api(Needs::context, [&] { launch(stub, *config, arguments); });
}

CUresult cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments,
                          std::size_t shared_bytes, CUstream stream) {
  const LaunchConfig config{grid, block, shared_bytes, stream};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

CUresult __cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments,
                            std::size_t shared_bytes, CUstream stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}
