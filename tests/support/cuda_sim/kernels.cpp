// SPDX-License-Identifier: Apache-2.0
// Simulates modules and launches. A kernel is known by the name of its entry: see
// support/gpu/kernels.hpp.
#include "support/gpu/kernels.hpp"

#include <chrono>
#include <cstring>
#include <string>

#include "support/cuda_sim/view.hpp"

namespace cuda_sim {
namespace {

using tensorlease::test::gpu::pattern;

// Queues one launch, or returns false if it would touch memory that it may not.
using Kernel = bool (*)(Stream& stream, void** parameters);

// This is the number of threads of the launch that is being queued.
std::uint64_t threads = 0;

struct Module {
  std::string text;
  int device;
};

struct Function {
  Kernel kernel;
  CUmodule module;
  bool is_loaded = false;
};

std::map<CUmodule, Module>& modules() { return lasting<std::map<CUmodule, Module>>(); }
std::map<CUfunction, Function>& functions() { return lasting<std::map<CUfunction, Function>>(); }

template <typename Map>
auto& find(Map& map, typename Map::key_type handle) {
  const auto found = map.find(handle);
  expect(found != map.end(), CUDA_ERROR_INVALID_HANDLE);
  return found->second;
}

template <typename T = std::uint64_t>
T parameter(void** parameters, int index) {
  T value;
  std::memcpy(&value, parameters[index], sizeof value);
  return value;
}

TOUCHES_SHARED_MEMORY void write_pattern(const View& view, std::uint32_t seed) {
  std::uint64_t index = 0;
  for (const Piece piece : view.pieces) {
    for (std::size_t i = 0; i < piece.size; ++i)
      piece.data[i] = pattern(seed, index++) ^ piece.mask;
  }
}

// Adds to `total` the bytes that differ from the pattern or, without a seed, the bytes' values.
TOUCHES_SHARED_MEMORY void reduce(const View& view, std::optional<std::uint32_t> seed,
                                  const Piece& total) {
  std::uint64_t index = 0;
  std::uint64_t found = 0;
  for (const Piece piece : view.pieces) {
    for (std::size_t i = 0; i < piece.size; ++i) {
      const std::uint8_t value = piece.data[i] ^ piece.mask;
      found += seed ? value != pattern(*seed, index++) : value;
    }
  }
  const std::uint64_t mask = total.mask * 0x0101'0101'0101'0101U;
  auto& cell = *reinterpret_cast<std::uint64_t*>(total.data);
  cell = ((cell ^ mask) + found) ^ mask;
}

std::optional<View> data_of(const Stream& stream, void** parameters, Access access) {
  return view_of(parameter(parameters, 0), parameter(parameters, 1), access, stream.device);
}

bool fill(Stream& stream, void** parameters) {
  const auto data = data_of(stream, parameters, Access::write);
  if (!data) return false;
  enqueue(stream, {&*data}, [data, seed = parameter<std::uint32_t>(parameters, 2)] {
    write_pattern(*data, seed);
    return true;
  });
  return true;
}

bool launch_reduce(Stream& stream, void** parameters, std::optional<std::uint32_t> seed) {
  const CUdeviceptr result = parameter(parameters, seed ? 3 : 2);
  const auto data = data_of(stream, parameters, Access::read);
  const auto total = view_of(result, 8, Access::write, stream.device);
  if (!data || !total || result % 8 != 0) return false;
  enqueue(stream, {&*data, &*total}, [data, seed, cell = total->pieces.front()] {
    reduce(*data, seed, cell);
    return true;
  });
  return true;
}

bool check(Stream& stream, void** parameters) {
  return launch_reduce(stream, parameters, parameter<std::uint32_t>(parameters, 2));
}

bool sum(Stream& stream, void** parameters) {
  return launch_reduce(stream, parameters, std::nullopt);
}

bool is_raised(const View& flag) {
  if (flag.pieces.empty()) return false;
  const Piece& cell = flag.pieces.front();
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(cell.data)) != cell.mask * 0x0101'0101U;
}

bool hold(Stream& stream, void** parameters) {
  using Clock = std::chrono::steady_clock;
  const CUdeviceptr address = parameter(parameters, 0);
  const std::chrono::nanoseconds time(parameter(parameters, 1));
  const auto flag = view_of(address, address == 0 ? 0 : 4, Access::read, stream.device);
  if (!flag || address % 4 != 0) return false;
  enqueue(stream, {&*flag}, [flag, time, end = Clock::time_point()]() mutable {
    if (end == Clock::time_point()) end = Clock::now() + time;
    return is_raised(*flag) || Clock::now() >= end;
  });
  return true;
}

TOUCHES_SHARED_MEMORY void write_numbers(const View& view, std::uint32_t first) {
  std::uint32_t at = 0;
  for (const Piece piece : view.pieces) {
    for (std::size_t i = 0; i < piece.size; ++i, ++at) {
      piece.data[i] = static_cast<std::uint8_t>((first + at / 4) >> at % 4 * 8) ^ piece.mask;
    }
  }
}

// Simulates the example program's kernel, in which each thread writes `first` plus its index to its
// own 32 bits.
bool number(Stream& stream, void** parameters) {
  const auto data = view_of(parameter(parameters, 0), threads * 4, Access::write, stream.device);
  if (!data) return false;
  enqueue(stream, {&*data}, [data, first = parameter<std::uint32_t>(parameters, 1)] {
    write_numbers(*data, first);
    return true;
  });
  return true;
}

// Stands for any kernel of a program that runs on the stand-in for libcudart.
bool idle(Stream& stream, void** /*parameters*/) {
  enqueue(stream, {[] { return true; }});
  return true;
}

Kernel kernel_named(const std::string& name) {
  if (name == "idle") return idle;
  if (name == "number") return number;
  if (name == "fill") return fill;
  if (name == "check") return check;
  if (name == "sum") return sum;
  if (name == "hold") return hold;
  diagnose("the kernel '%s' is not simulated", name.c_str());
}

}  // namespace
}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api(Needs::context, [&] {
    const std::string text = &out(static_cast<const char*>(image));
    expect(text.find(".version") != std::string::npos, CUDA_ERROR_INVALID_PTX);
    out(module) = new_handle<CUmodule>();
    modules()[*module] = {text, current_device()};
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return api(Needs::context,
             [&] { expect(modules().erase(module) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return api(Needs::context, [&] {
    const std::string entry = ".entry " + std::string(&out(name)) + "(";
    expect(find(modules(), module).text.find(entry) != std::string::npos, CUDA_ERROR_NOT_FOUND);
    out(function) = new_handle<CUfunction>();
    functions()[*function] = {kernel_named(name), module};
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream on, void** parameters, void** extra) {
  return api(Needs::context, [&] {
    Function& function = find(functions(), handle);
    const auto stream = find_stream(on);
    expect(find(modules(), function.module).device == stream->device, CUDA_ERROR_INVALID_HANDLE);
    expect(grid_x > 0 && grid_y == 1 && grid_z == 1 && parameters != nullptr && extra == nullptr);
    expect(block_x > 0 && block_x <= 1024 && block_y == 1 && block_z == 1);
    if (!function.is_loaded && driver.switches.lazy_loading != 0) drain_under_lock();
    function.is_loaded = true;
    threads = std::uint64_t{grid_x} * block_x;
    if (function.kernel(*stream, parameters)) return;
    enqueue(*stream, {[] {
      driver.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
      return true;
    }});
  });
}
