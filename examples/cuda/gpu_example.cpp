// SPDX-License-Identifier: Apache-2.0
// A producer fills GPU tensors with a kernel, and two consumers each read all of them. It uses the
// driver API and PTX, so it needs no CUDA compiler; a `cudaStream_t` and `<<<...>>>` work as well.
#include <cuda.h>
#include <sys/wait.h>
#include <tensorlease/cuda.hpp>
#include <tensorlease/tensorlease.hpp>
#include <unistd.h>

#include <array>
#include <iostream>
#include <numeric>
#include <stdexcept>

namespace {

namespace tl = tensorlease;

constexpr int steps = 10;
constexpr int rows = 64;
constexpr int columns = 256;
constexpr tl::QueueOptions options{.capacity = steps, .senders = 1};

// The kernel is: __global__ void number(int* data, int first) { int i = ...; data[i] = first + i; }
constexpr const char* ptx = R"(
.version 6.3
.target sm_52
.address_size 64
.visible .entry number(.param .u64 p_data, .param .u32 p_first) {
  .reg .u64 data;
  .reg .u32 first, row, width, index;
  ld.param.u64 data, [p_data];
  ld.param.u32 first, [p_first];
  mov.u32 row, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 index, %tid.x;
  mad.lo.u32 index, row, width, index;
  mad.wide.u32 data, index, 4, data;
  add.u32 first, first, index;
  st.global.u32 [data], first;
  ret;
})";

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

CUstream start_cuda() {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

void produce(const tl::Domain& domain) {
  const std::array queues{domain.queue("first", options), domain.queue("second", options)};
  for (const tl::Queue& queue : queues) queue.begin_sending();
  CUstream stream = start_cuda();
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  check(cuModuleLoadData(&module, ptx));
  check(cuModuleGetFunction(&kernel, module, "number"));

  for (int step = 0; step < steps; ++step) {
    const auto batch = tl::cuda::empty(domain, {rows, columns}, tl::int32, 0, stream);
    void* data = batch.data();
    std::array<void*, 2> arguments{&data, &step};
    check(cuLaunchKernel(kernel, rows, 1, 1, columns, 1, 1, 0, stream, arguments.data(), nullptr));
    for (const tl::Queue& queue : queues) queue.send({{"batch", batch}});  // This does not wait.
  }
}

bool consume(const tl::Domain& domain, const char* name) {
  const auto queue = domain.queue(name, options);
  CUstream stream = start_cuda();
  constexpr long count = rows * columns;
  int right = 0;
  for (long step = 0; const auto message = queue.receive(30s); ++step) {
    tl::cuda::use_on(*message, stream);  // The stream will wait for the producer's kernel.
    const auto batch = tl::cuda::to_host(domain, message->at("batch"), stream);
    const long sum = std::accumulate(batch.data<int>(), batch.data<int>() + count, 0L);
    if (sum == count * step + count * (count - 1) / 2) ++right;
  }
  std::cout << queue.name() + ": " + std::to_string(right) + " batches had the right sum\n";
  return right == steps;
}

}  // namespace

int main() try {
  if (tl::cuda::device_count() == 0) throw std::runtime_error("there is no GPU");
  const std::string name = "gpu-example-" + std::to_string(getpid());
  // The consumers are forked before this process initialises CUDA.
  for (const char* queue : {"first", "second"}) {
    if (fork() == 0) return consume(tl::Domain::open(name), queue) ? 0 : 1;
  }
  const auto domain = tl::Domain::open(name);
  produce(domain);

  int finished = 0;
  for (int status = 0; wait(&status) > 0;) finished += status == 0 ? 1 : 0;
  return finished == 2 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
