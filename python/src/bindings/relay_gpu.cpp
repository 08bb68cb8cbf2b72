// SPDX-License-Identifier: Apache-2.0
// The class `_RelayGpu`: a relay's allocations and copies, which never touch a trainer's stream.
#include "bindings/relay_gpu.hpp"

#include <nanobind/stl/string.h>

#include <map>
#include <mutex>

#include "gil.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease::python {

namespace {

// The streams of one thread. A hold may still name a stream after the thread has ended, so streams
// are never destroyed, and pass to a later thread instead.
class ThreadStreams {
 public:
  ThreadStreams() = default;
  ThreadStreams(const ThreadStreams&) = delete;
  ThreadStreams& operator=(const ThreadStreams&) = delete;
  ~ThreadStreams() {
    const std::lock_guard lock(mutex);
    unused().merge(streams_);
  }

  cuda::Stream on(int device) {
    if (const auto own = streams_.find(device); own != streams_.end()) return own->second;
    {
      const std::lock_guard lock(mutex);
      if (auto node = unused().extract(device)) return streams_.insert(std::move(node))->second;
    }
    return streams_.emplace(device, detail::private_stream(device))->second;
  }

 private:
  using ByDevice = std::multimap<int, cuda::Stream>;

  static ByDevice& unused() {
    static auto* const streams = new ByDevice;
    return *streams;
  }

  static inline std::mutex mutex;
  ByDevice streams_;
};

cuda::Stream stream_on(int device) {
  thread_local ThreadStreams streams;
  return streams.on(device);
}

// A send does not wait for a private stream, so an upload must be complete before it is passed on.
void finish_uploads(const Domain& domain, int device) {
  const Tensor event = cuda::record_event(domain, device, stream_on(device));
  static_cast<void>(cuda::wait(event, Timeout::max()));
}

template <typename Make>
nb::object make_without_gil(const Make& make) {
  return make_array(without_gil(make), Library::tensorlease);
}

nb::object empty(const Domain& domain, std::int64_t size, int device) {
  return make_without_gil(
      [&] { return cuda::empty(domain, {size}, uint8, device, stream_on(device)); });
}

nb::object download(const Domain& domain, const PyTensor& segment) {
  return make_without_gil([&, tensor = segment.tensor()] {
    return cuda::to_host(domain, tensor, stream_on(cuda::device_of(tensor)));
  });
}

nb::list upload(const Domain& domain, const nb::list& rows, int device) {
  std::vector<Tensor> segments;
  for (const nb::handle row : rows) segments.push_back(nb::cast<const PyTensor&>(row).tensor());
  if (!segments.empty()) {
    const WithoutGil unlocked;
    for (Tensor& row : segments) row = cuda::copy(domain, row, device, stream_on(device));
    finish_uploads(domain, device);
  }
  nb::list copies;
  for (Tensor& row : segments) copies.append(make_array(std::move(row), Library::tensorlease));
  return copies;
}

std::uintptr_t address(const PyTensor& segment) {
  return without_gil([tensor = segment.tensor()] {
    void* const data = cuda::use_on(tensor, stream_on(cuda::device_of(tensor)));
    return reinterpret_cast<std::uintptr_t>(data);
  });
}

std::uintptr_t stream(int device) {
  return without_gil([device] { return reinterpret_cast<std::uintptr_t>(stream_on(device)); });
}

std::string uuid(std::size_t device) {
  return without_gil([device] { return cuda::driver_info().devices.at(device).uuid; });
}

struct RelayGpu {};

}  // namespace

// CUDA's copies keep the strides, so the gaps are closed on the host.
Tensor compact_on_relay_stream(const Domain& domain, const Tensor& tensor) {
  const int device = cuda::device_of(tensor);
  const cuda::Stream stream = stream_on(device);
  const Tensor rows = domain.copy(cuda::to_host(domain, tensor, stream));
  Tensor copy = cuda::copy(domain, rows, device, stream);
  finish_uploads(domain, device);
  return copy;
}

void bind_relay_gpu(nb::module_& module) {
  nb::class_<RelayGpu>(module, "_RelayGpu", nb::is_final())
      .def_static("empty", empty)
      .def_static("download", download)
      .def_static("upload", upload)
      .def_static("address", address)
      .def_static("stream", stream)
      .def_static("uuid", uuid);
}

}  // namespace tensorlease::python
