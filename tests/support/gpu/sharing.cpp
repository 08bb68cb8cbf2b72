// SPDX-License-Identifier: Apache-2.0
// This file implements the helpers of sharing.hpp.
#include "support/gpu/sharing.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <list>
#include <string>

#include "support/checks.hpp"
#include "support/cuda_sim/control.hpp"

namespace tensorlease::test::gpu {
namespace {

constexpr auto descriptor_type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// The file has a name for a moment, because gVisor has no O_TMPFILE.
int create_unnamed_file() {
  std::string path = "/dev/shm/tensorlease-XXXXXX";
  const int fd = checked(::mkostemp(path.data(), O_CLOEXEC), "create a file in /dev/shm");
  ::unlink(path.c_str());
  return fd;
}

// A datagram with room for one descriptor. qemu-user does not receive an empty one, so it has a
// byte.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{nullptr, 0, &data, 1, control.data(), control.size(), 0};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
};

void send_descriptor(int socket, const Descriptor& fd) {
  Envelope envelope;
  envelope.header->cmsg_len = CMSG_LEN(sizeof(int));
  envelope.header->cmsg_level = SOL_SOCKET;
  envelope.header->cmsg_type = SCM_RIGHTS;
  const int number = fd.get();
  std::memcpy(CMSG_DATA(envelope.header), &number, sizeof number);
  checked(static_cast<int>(::sendmsg(socket, &envelope.message, 0)), "sendmsg");
}

void serve(Parent& parent) {
  use_device();
  const Stream stream;
  std::optional<Memory> memory(block);
  std::optional<Gate> gate;
  std::list<Memory> small;
  const Segment segment(1);
  CUevent event = nullptr;
  CUipcEventHandle event_handle;
  CU(cuEventCreate(&event, ipc_event));
  CU(cuIpcGetEventHandle(&event_handle, event));
  const auto filled = [&](CUdeviceptr address, std::size_t size) {
    fill(address, size, 1, stream.get());
    stream.synchronize();
    return address;
  };
  filled(memory->get(), block);
  filled(segment.get(), block);

  while (true) {
    const std::string order = parent.await();
    std::string answer;
    if (order == "handle") answer = handle_of(memory->get());
    if (order == "address") answer = bytes_of(memory->get());
    if (order == "event") answer = bytes_of(event_handle);
    if (order == "small") answer = handle_of(filled(small.emplace_back(4 * kib).get(), 4 * kib));
    if (order == "chunk")
      send_descriptor(std::stoi(parent.arg(0)), Descriptor(export_chunk(segment.get())));
    if (order == "close gate") gate.emplace(stream.get());
    if (order == "open gate") gate.reset();
    if (order == "write") fill(memory->get(), block, 2, stream.get());
    if (order == "record") CU(cuEventRecord(event, stream.get()));
    if (order == "destroy event") CU(cuEventDestroy(event));
    if (order == "reallocate") memory.emplace(block);
    if (order.starts_with("set ") && sim::active()) sim::set(order.c_str() + 4);
    parent.post(answer);
    if (order == "exit") std::exit(0);
  }
}

Child start_exporter(Descriptor& ours) {
  std::array<int, 2> pair{};
  checked(::socketpair(AF_UNIX, SOCK_DGRAM, 0, pair.data()), "socketpair");
  ours = Descriptor(pair[0]);
  const Descriptor theirs(pair[1]);
  return Child::exec([](Parent& parent) { serve(parent); }, {std::to_string(theirs.get())});
}

}  // namespace

std::string handle_of(CUdeviceptr address) {
  CUipcMemHandle handle;
  CU(cuIpcGetMemHandle(&handle, address));
  return bytes_of(handle);
}

CUresult try_open(const std::string& handle, CUdeviceptr* address) {
  CUdeviceptr ignored = 0;
  return cuIpcOpenMemHandle(address != nullptr ? address : &ignored,
                            from_bytes<CUipcMemHandle>(handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

CUdeviceptr open_memory(const std::string& handle) {
  CUdeviceptr address = 0;
  require(try_open(handle, &address), "cuIpcOpenMemHandle");
  return address;
}

CUevent open_event(const std::string& handle) {
  CUevent event = nullptr;
  require(cuIpcOpenEventHandle(&event, from_bytes<CUipcEventHandle>(handle)),
          "cuIpcOpenEventHandle");
  return event;
}

int export_chunk(CUdeviceptr address) {
  CUmemGenericAllocationHandle handle = 0;
  int fd = -1;
  if (cuMemRetainAllocationHandle(&handle, pointer(address)) != CUDA_SUCCESS) return -1;
  const CUresult result = cuMemExportToShareableHandle(&fd, handle, descriptor_type, 0);
  CU(cuMemRelease(handle));
  return result == CUDA_SUCCESS ? fd : -1;
}

CUdeviceptr map_chunk(int fd) {
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  require(cuMemImportFromShareableHandle(&handle, pointer(fd), descriptor_type),
          "cuMemImportFromShareableHandle");
  CU(cuMemAddressReserve(&address, block, 0, 0, 0));
  CU(cuMemMap(address, block, 0, handle, 0));
  CU(cuMemRelease(handle));
  return address;
}

void grant(CUdeviceptr address, CUmemAccess_flags flags) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, flags};
  CU(cuMemSetAccess(address, block, &access, 1));
}

std::uint64_t buffer_id(CUdeviceptr address) {
  std::uint64_t id = 0;
  CU(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address));
  return id;
}

std::uint8_t first_byte(CUdeviceptr address) { return download(address, 1, nullptr).front(); }

bool becomes_idle(const Stream& stream, std::chrono::milliseconds deadline) {
  return eventually(deadline, [&] { return stream.idle(); });
}

SharedPages::SharedPages(std::size_t bytes) : file(create_unnamed_file()), size(bytes) {
  checked(::ftruncate(file.get(), static_cast<off_t>(size)), "ftruncate");
  data =
      static_cast<char*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0));
  checked(data == MAP_FAILED ? -1 : 0, "mmap");
}

CUdeviceptr SharedPages::pin() const {
  CUdeviceptr address = 0;
  CU(cuMemHostRegister(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
  CU(cuMemHostGetDevicePointer(&address, data, 0));
  return address;
}

void SharedPages::punch() const {
  checked(::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, ::getpagesize()),
          "fallocate");
}

Exporter::Exporter() : process_(start_exporter(socket_)) {}

void Exporter::tell(std::initializer_list<const char*> orders) {
  for (const char* order : orders) ask(order);
}

int Exporter::chunk() {
  ask("chunk");
  Envelope envelope;
  checked(static_cast<int>(::recvmsg(socket_.get(), &envelope.message, MSG_DONTWAIT)), "recvmsg");
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(envelope.header), sizeof fd);
  return fd;
}

}  // namespace tensorlease::test::gpu
