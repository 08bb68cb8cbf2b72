// SPDX-License-Identifier: Apache-2.0
// This file has the fixture and the helpers of the tests of GPU tensors.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "support/gpu/testing.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::test {

inline constexpr std::size_t bytes = 64 * kib;

inline CUdeviceptr address_of(const Tensor& tensor) { return gpu::address(tensor.data()); }

/// A side is one process's part in a test: the domain, its queue, and a stream.
struct Side {
  explicit Side(const std::string& name, int ordinal = 0)
      : device(ordinal), context(gpu::use_device(ordinal)), domain(Domain::open(name)) {}
  explicit Side(const Parent& parent) : Side(parent.arg(0)) {}

  /// Queues a kernel that writes pattern `seed` to a tensor.
  [[nodiscard]] Tensor fill(Tensor tensor, std::uint32_t seed) const {
    gpu::fill(address_of(tensor), tensor.nbytes(), seed, stream.get());
    return tensor;
  }
  [[nodiscard]] Tensor pooled(std::uint32_t seed, std::size_t size = bytes) const {
    const auto elements = static_cast<std::int64_t>(size);
    return fill(cuda::empty(domain, {elements}, uint8, device, stream.get()), seed);
  }
  /// Shares a part of a `gpu::Memory` or a `gpu::Segment`, which the tensor keeps alive.
  template <typename Memory>
  [[nodiscard]] Tensor shared(const std::shared_ptr<Memory>& memory, std::uint32_t seed,
                              std::size_t offset = 0, std::size_t size = bytes) const {
    return fill(
        cuda::share(domain, gpu::pointer(memory->get() + offset), size, stream.get(), memory),
        seed);
  }
  [[nodiscard]] bool holds(const Tensor& tensor, std::uint32_t seed) const {
    return gpu::holds_pattern(gpu::address(cuda::use_on(tensor, stream.get())), tensor.nbytes(),
                              seed, stream.get());
  }
  /// Allocates and registers what a send needs, which a real driver may not do behind a gate.
  void warm_up() const { static_cast<void>(redeem(domain.ticket(pooled(0)))); }
  void send(const Tensor& tensor) const { put(queue, {{"t", tensor}}); }
  [[nodiscard]] Tensor receive() const { return next(queue).at("t"); }

  int device;
  CUcontext context;
  Domain domain;
  Queue queue = domain.queue("tensors");
  gpu::Stream stream;
};

struct OnGpu : ::testing::Test, Side {
  OnGpu() : Side(unique_name()) {}
  // Collect everything, so that the next test starts with the driver's counts at rest.
  void TearDown() override { cuda::collect(domain); }

  template <typename Body>
  [[nodiscard]] Child start(Body body, const std::string& argument = "") const {
    return Child::exec(body, {domain.name(), argument});
  }

  /// Starts a process that takes commands: "take N" receives a tensor, expects pattern N and keeps
  /// the tensor; "check N" checks the last tensor again; "drop" drops all tensors; "leave" ends the
  /// process. Each answer is the number of blocks it has opened, if the simulation counts them.
  [[nodiscard]] Child start_consumer(const std::string& visible_devices = "") const {
    const auto consume = [](Parent& parent) {
      if (!parent.arg(1).empty()) set_environment("CUDA_VISIBLE_DEVICES", parent.arg(1));
      const Side side(parent);
      std::vector<Tensor> kept;
      for (std::string order; (order = parent.await()) != "leave";) {
        if (order.starts_with("take")) kept.push_back(side.receive());
        if (order == "drop") {
          kept.clear();
        } else {
          EXPECT_TRUE(side.holds(kept.back(), std::stoi(order.substr(order.find(' '))))) << order;
        }
        parent.post(std::to_string(
            !sim::active() ? 0 : sim::calls("cuIpcOpenMemHandle") + sim::calls("cuMemSetAccess")));
      }
    };
    return start(consume, visible_devices);
  }
};

inline void dismiss(Child& consumer) {
  consumer.post("leave");
  consumer.join();
}

/// Allocates device memory whose deleter works on any thread, as a keep-alive's deleter must.
template <typename Memory>
std::shared_ptr<Memory> allocate(std::size_t size) {
  return {new Memory(size), [](const Memory* memory) {
            gpu::use_device();
            delete memory;
          }};
}

/// Returns whether `predicate` stays true for much longer than the runtime takes to react.
inline bool stays(const std::function<bool()>& predicate) {
  return !eventually(150ms, [&] { return !predicate(); });
}

}  // namespace tensorlease::test
