// SPDX-License-Identifier: Apache-2.0
// Loads and initialises the CUDA driver, and turns its error codes into exceptions.
#include "driver/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>

#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr const char* fork_advice =
    "this process was forked after CUDA was initialised, so it cannot use CUDA; start it with "
    "spawn or forkserver instead";

struct Loaded {
  Driver driver;
  std::vector<Gpu> gpus;
  std::vector<std::atomic<CUcontext>> contexts;
};

// This state is never destroyed. `init_started` is set before `loading` is first taken, so a forked
// child that could find `loading` locked sees `forked`, and never waits for the mutex.
constinit std::atomic<Loaded*> loaded{nullptr};
constinit std::atomic<bool> init_started{false};
constinit std::atomic<bool> forked{false};
constinit std::mutex loading;

constinit thread_local bool is_relaxed = false;

struct PrivateStream {
  CUstream stream;
  const PrivateStream* next;
};
constinit std::atomic<const PrivateStream*> private_streams{nullptr};

[[gnu::constructor(101)]] void register_fork_handler() {
  pthread_atfork(nullptr, nullptr, [] { forked.store(init_started.load()); });
}

// `load_driver` sets this, so that errors can be named before the driver is initialised.
constinit std::atomic<PFN_cuGetErrorName_v6000> get_error_name{nullptr};

std::string name_of(CUresult result) {
  const char* name = nullptr;
  get_error_name.load()(result, &name);
  return cat(name != nullptr ? name : "an unknown error", " (", static_cast<int>(result), ")");
}

Gpu describe(const Driver& calls, int ordinal) {
  Gpu gpu{.ordinal = ordinal};
  calls.get_device(&gpu.device, ordinal);
  CUuuid uuid{};
  calls.get_device_uuid(&uuid, gpu.device);
  std::memcpy(gpu.uuid.data(), uuid.bytes, gpu.uuid.size());
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    calls.get_device_attribute(&value, attribute, gpu.device);
    return value != 0;
  };
  gpu.supports_vmm_sharing = has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
                             has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  return gpu;
}

Loaded& initialise() {
  auto state = std::make_unique<Loaded>();
  const Driver& calls = state->driver = load_driver();
  init_started.store(true);
  const std::lock_guard lock(loading);
  if (Loaded* done = loaded.load()) return *done;
  if (calls.init.fails_with(CUDA_ERROR_NOT_INITIALIZED, 0)) throw DeviceError(fork_advice);
  int count = 0;
  calls.get_device_count(&count);
  for (int ordinal = 0; ordinal < count; ++ordinal) state->gpus.push_back(describe(calls, ordinal));
  state->contexts = std::vector<std::atomic<CUcontext>>(count);
  loaded.store(state.get());
  return *state.release();
}

Loaded& state() {
  if (forked.load()) throw DeviceError(fork_advice);
  Loaded* done = loaded.load();
  return done != nullptr ? *done : initialise();
}

std::string describe_visible() {
  const std::optional<std::string> chosen = environment("CUDA_VISIBLE_DEVICES");
  return cat("this process sees ", gpus().size(), gpus().size() == 1 ? " GPU" : " GPUs",
             chosen ? ", with CUDA_VISIBLE_DEVICES=" + escape(*chosen) : "");
}

}  // namespace

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw DeviceError(cat("there is no NVIDIA driver: ", dlerror()));
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) throw DeviceError("the NVIDIA driver is older than CUDA 12.0");

  const auto bind = [find](auto& call, const char* name, int version) {
    void* address = nullptr;
    const CUresult result =
        find(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (result != CUDA_SUCCESS || address == nullptr) {
      throw DeviceError(cat("the NVIDIA driver lacks ", name, " at version ", version));
    }
    call = {reinterpret_cast<decltype(call.attempt)>(address), name};
  };
  Driver calls;
#define TENSORLEASE_BIND(member, call, version) bind(calls.member, #call, version);
  TENSORLEASE_DRIVER_CALLS(TENSORLEASE_BIND)
#undef TENSORLEASE_BIND
  get_error_name.store(calls.get_error_name.attempt);
  calls.get_version(&calls.version);
  if (calls.version >= 12050) bind(calls.record_context, "cuCtxRecordEvent", 12050);
  return calls;
}

const Driver& driver() { return state().driver; }

bool is_forked_from_cuda() noexcept { return forked.load(); }

void throw_driver_error(const char* call, CUresult result) {
  const std::string text = cat(call, " failed with ", name_of(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(text);
  throw DeviceError(text);
}

bool is_fatal(CUresult result) noexcept {
  // The headers of CUDA 12.5 lack some of these names.
  constexpr int contained = 226;
  constexpr int tensor_memory_leak = 721;
  const int code = result;
  return code == contained || code == tensor_memory_leak ||
         result == CUDA_ERROR_MPS_CLIENT_TERMINATED || result == CUDA_ERROR_EXTERNAL_DEVICE ||
         result == CUDA_ERROR_ECC_UNCORRECTABLE || result == CUDA_ERROR_ILLEGAL_ADDRESS ||
         result == CUDA_ERROR_LAUNCH_TIMEOUT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED ||
         result == CUDA_ERROR_ASSERT ||
         (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

std::string format_uuid(const Uuid& uuid) {
  const auto part = [&uuid](std::size_t at, std::size_t size) { return hex({&uuid[at], size}); };
  return cat("GPU-", part(0, 4), "-", part(4, 2), "-", part(6, 2), "-", part(8, 2), "-",
             part(10, 6));
}

const std::vector<Gpu>& gpus() { return state().gpus; }

const Gpu& gpu_at(int ordinal) {
  if (ordinal < 0 || ordinal >= std::ssize(gpus())) {
    throw DeviceError(cat("there is no device ", ordinal, ": ", describe_visible()));
  }
  return gpus()[ordinal];
}

const Gpu& gpu_with(const Uuid& uuid) {
  for (const Gpu& gpu : gpus()) {
    if (gpu.uuid == uuid) return gpu;
  }
  throw DeviceError(
      cat("it is on ", format_uuid(uuid), ", which is not visible: ", describe_visible()));
}

CUcontext context_of(const Gpu& gpu) {
  std::atomic<CUcontext>& known = state().contexts[gpu.ordinal];
  CUcontext context = known.load();
  if (context == nullptr) {
    driver().retain_context(&context, gpu.device);
    known.store(context);
  }
  return context;
}

bool is_in_use(const Gpu& gpu) noexcept {
  const Loaded& known = *loaded.load();
  unsigned flags = 0;
  int active = 0;
  return known.contexts[gpu.ordinal].load() != nullptr ||
         !known.driver.get_context_state.retry(gpu.device, &flags, &active) || active != 0;
}

CUstream create_private_stream(const Gpu& gpu) {
  const ContextGuard guard(gpu);
  CUstream stream = nullptr;
  driver().create_stream(&stream, CU_STREAM_NON_BLOCKING);
  auto* added = new PrivateStream{stream, private_streams.load()};
  while (!private_streams.compare_exchange_weak(added->next, added)) {
  }
  return stream;
}

bool is_private_stream(CUstream stream) noexcept {
  const PrivateStream* known = private_streams.load();
  while (known != nullptr && known->stream != stream) known = known->next;
  return known != nullptr;
}

RelaxedCaptureMode::RelaxedCaptureMode() {
  if (is_relaxed) return;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().exchange_capture_mode(&mode);
  previous_ = mode;
  is_relaxed = true;
}

RelaxedCaptureMode::~RelaxedCaptureMode() {
  if (!previous_) return;
  loaded.load()->driver.exchange_capture_mode.retry(&*previous_);
  is_relaxed = false;
}

void RelaxedCaptureMode::keep_on_this_thread() noexcept {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  is_relaxed = loaded.load()->driver.exchange_capture_mode.retry(&mode);
}

CurrentContext::CurrentContext(const Gpu& gpu) {
  CUcontext wanted = context_of(gpu);
  CUcontext current = nullptr;
  driver().get_context(&current);
  if (current == wanted) return;
  driver().push_context(wanted);
  pushed_ = true;
}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  if (pushed_) loaded.load()->driver.pop_context.retry(&popped);
}

}  // namespace tensorlease::detail
