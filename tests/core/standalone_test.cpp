// SPDX-License-Identifier: Apache-2.0
// Tests core with no other layer linked: host tensors, and the device interface on a fake backend.
#include <dlpack/dlpack.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <string>

#include "tensorlease/core/member.hpp"
#include "tensorlease/to_dlpack.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr auto fake_device = static_cast<DeviceType>(kDLExtDev);
constexpr auto unregistered_device = static_cast<DeviceType>(kDLMetal);
constexpr int fake_device_number = 3;

constexpr ObjectHooks hooks{[](const Context&) {}, [](const Region&) { return std::string(); },
                            "scopes"};

// The fake backend keeps this state for each member. Its device memory is an array.
struct FakeState : DeviceState {
  static constexpr DeviceType device_type = fake_device;

  std::array<float, 16> memory{};
  void* last_stream = nullptr;
  int holds_for_all_streams = 0;
};

struct OtherState : DeviceState {
  static constexpr DeviceType device_type = unregistered_device;
};

// Returns the fake backend's description of a storage, which is an index into its memory.
std::size_t& description_of(const LocalHold& local) {
  const Region& region = local.member->region();
  return *reinterpret_cast<std::size_t*>(region.heap + region.storages[local.hold.slot].offset);
}

class FakeBackend final : public DeviceBackend {
  static FakeState& state_of(const Tensor& tensor) {
    return *StorageAccess::local(tensor.storage())->member->device_state<FakeState>();
  }

  std::byte* data(LocalHold& local) const override {
    FakeState& state = *local.member->device_state<FakeState>();
    return reinterpret_cast<std::byte*>(&state.memory.at(description_of(local)));
  }
  [[nodiscard]] int device_of(const Tensor& /*tensor*/) const override {
    return fake_device_number;
  }
  void use_on(const Tensor& tensor, void* stream) const override {
    state_of(tensor).last_stream = stream;
  }
  void hold_for_all_streams(const Tensor& tensor) const override {
    ++state_of(tensor).holds_for_all_streams;
  }
  Tensor copy(Member& /*member*/, std::span<const std::byte> /*bytes*/, int /*device*/,
              void* /*stream*/) const override {
    throw DeviceError("only ipc copies");
  }
};

// Records the hold that it is asked to release later.
struct FakeUse final : DeviceUse {
  void fence_writes() override {}
  void release_later(Hold deferred) noexcept override { hold = deferred; }

  Hold hold;
};

struct CoreAlone : ::testing::Test {
  CoreAlone() {
    static constexpr FakeBackend backend;
    register_device_backend(fake_device, backend);
    member.set_device_state(&state);
  }

  // Returns four floats on a device, which start at `index` of the fake backend's memory.
  Tensor device_tensor(DeviceType type, std::size_t index) {
    Storage storage = member.allocate_on_device(type, sizeof index, 4 * sizeof(float), 0);
    description_of(*StorageAccess::local(storage)) = index;
    return {std::move(storage), float32, {4}};
  }

  FakeState state;
  Member member{Region::create_file({.backing = Backing::memfd, .capacity = 4 * chunk_size}), true,
                default_timeout, hooks};
};

TEST_F(CoreAlone, AllocatesViewsAndRecyclesAHostTensor) {
  Tensor tensor(member.allocate(6 * sizeof(float)), float32, {2, 3});
  tensor.data<float>()[4] = 7;
  EXPECT_EQ(*tensor.transpose(0, 1).select(0, 1).select(0, 1).data<float>(), 7);

  const StorageId first = tensor.storage().id();
  tensor = {};
  EXPECT_EQ(member.allocate(6 * sizeof(float)).id(), (StorageId{first.slot, first.generation + 1}));
}

TEST_F(CoreAlone, LendsAHostTensorThroughDLPack) {
  const Tensor tensor(member.allocate(6 * sizeof(float)), float32, {2, 3});
  auto* managed = to_dlpack<DLManagedTensor>(tensor.select(0, 1));
  EXPECT_EQ(managed->dl_tensor.device.device_type, kDLCPU);
  EXPECT_EQ(view_of(&managed->dl_tensor, nullptr).find_lent().data(), tensor.data<float>() + 3);
  managed->deleter(managed);
  EXPECT_FALSE(LentTensor::find(tensor.data()));
}

TEST_F(CoreAlone, ADeviceStorageGetsItsAddressFromItsBackend) {
  const Tensor tensor = device_tensor(fake_device, 8);
  EXPECT_TRUE(tensor.storage().on_device());
  EXPECT_EQ(tensor.slice(0, 1, 3).data(), &state.memory[9]);
}

TEST_F(CoreAlone, TheBackendIsFoundByTheTagInTheSharedRecord) {
  const Tensor tensor = device_tensor(fake_device, 8);
  Member receiver(Fd::from([&] { return dup(member.region().fd()); }), false, default_timeout,
                  hooks);
  FakeState receiver_state;
  receiver.set_device_state(&receiver_state);

  const Storage received =
      receiver.adopt(add_hold(receiver.context(), tensor.storage().id().slot, receiver.self()));
  EXPECT_EQ(static_cast<void*>(received.data()), &receiver_state.memory[8]);
}

TEST_F(CoreAlone, EachBackendHasItsOwnState) {
  EXPECT_EQ(member.device_state<FakeState>(), &state);
  EXPECT_EQ(member.device_state<OtherState>(), nullptr);
}

TEST_F(CoreAlone, LendsADeviceTensorThroughItsBackend) {
  int stream = 0;
  int other_stream = 0;
  const Tensor tensor = device_tensor(fake_device, 4);
  auto* managed = to_dlpack<DLManagedTensor>(tensor, reinterpret_cast<cuda::Stream>(&stream));
  EXPECT_EQ(managed->dl_tensor.data, &state.memory[4]);
  EXPECT_EQ(managed->dl_tensor.device.device_type, kDLExtDev);
  EXPECT_EQ(managed->dl_tensor.device.device_id, fake_device_number);
  EXPECT_EQ(state.last_stream, &stream);
  EXPECT_EQ(state.holds_for_all_streams, 1);

  EXPECT_EQ(view_of(&managed->dl_tensor, &other_stream).find_lent().storage(), tensor.storage());
  EXPECT_EQ(state.last_stream, &other_stream);
  managed->deleter(managed);
}

TEST_F(CoreAlone, ABackendDecidesWhenADroppedStorageIsReleased) {
  FakeUse use;
  Tensor tensor = device_tensor(fake_device, 0);
  const StorageId id = tensor.storage().id();
  StorageAccess::local(tensor.storage())->device_use.store(&use);
  tensor = {};
  EXPECT_FALSE(has_ended(member.region(), id));
  use.hold.release();
  EXPECT_TRUE(has_ended(member.region(), id));
}

TEST_F(CoreAlone, AStorageWithNoBackendCanBeViewedButNotUsed) {
  EXPECT_FALSE(has_device_backend(cuda_device));
  for (const DeviceType type : {unregistered_device, static_cast<DeviceType>(max_device_types)}) {
    const Tensor view = device_tensor(type, 0).slice(0, 1, 3);
    const auto names_the_type = ThrowsMessage<DeviceError>(HasSubstr(
        "device type " + std::to_string(type) + ": this build of tensorlease has no backend"));
    EXPECT_THAT([&] { return view.data(); }, names_the_type);
    EXPECT_THAT([&] { return to_dlpack<DLManagedTensor>(view); }, names_the_type);
  }
}

}  // namespace
}  // namespace tensorlease::test
