// SPDX-License-Identifier: Apache-2.0
// CUDA's `DeviceBackend`. A build without CUDA registers it too, so that off.cpp gives the errors.
#include "backend.hpp"

#include "tensorlease/cuda.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

class CudaBackend final : public DeviceBackend {
  std::byte* data(LocalHold& local) const override { return cuda_data(local); }
  [[nodiscard]] int device_of(const Tensor& tensor) const override {
    return cuda::device_of(tensor);
  }
  void use_on(const Tensor& tensor, void* stream) const override {
    cuda::use_on(tensor, static_cast<cuda::Stream>(stream));
  }
  void hold_for_all_streams(const Tensor& tensor) const override {
    cuda::hold_for_all_streams(tensor);
  }
  Tensor copy(Member& member, std::span<const std::byte> bytes, int device,
              void* on) const override {
    const auto domain = DomainState::handle_to(DomainState::owner_of(member));
    const auto stream = static_cast<cuda::Stream>(on);
    Tensor copied = cuda::copy(domain, bytes.data(), bytes.size(), device, stream);
    static_cast<void>(cuda::wait(cuda::record_event(domain, device, stream), Timeout::max()));
    return copied;
  }
  [[nodiscard]] bool is_lost(const LocalHold& local) const noexcept override {
    return cuda_is_lost(local);
  }
  void unpin_idle(Member& member) const override { cuda_unpin_idle(member); }
};

// This runs at load time, before the program's static constructors. Nothing calls it, so
// CMakeLists.txt names it to the linker, which would otherwise leave it in the static library.
extern "C" [[gnu::constructor(101)]] void tensorlease_register_cuda() {
  static constexpr CudaBackend backend;
  register_device_backend(DeviceType::cuda_device, backend);
}

}  // namespace tensorlease::detail
