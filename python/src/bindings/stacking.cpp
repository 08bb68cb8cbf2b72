// SPDX-License-Identifier: Apache-2.0
// Stacking a batch that is larger than the processor's caches, with stores that bypass them.
//
// An ordinary store first reads its cache line from memory, which is a third of a copy's traffic.
// `memcpy` avoids that only for a single copy of many megabytes, and a sample is smaller.
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <cstring>

#include "bindings/bindings.hpp"
#include "gil.hpp"

namespace tensorlease::python {

namespace {

#ifdef __x86_64__

// The gain is measured on AMD's processors. Some of Intel's are known to stream slowly.
bool is_streaming_faster() noexcept { return __builtin_cpu_is("amd") != 0; }

void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  constexpr std::size_t line = 64;
  const std::size_t head = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % line);
  const std::size_t end = size - (size - head) % line;
  std::memcpy(to, from, head);
  for (std::size_t at = head; at < end; at += line) {
    const auto* source = reinterpret_cast<const __m128i*>(from + at);
    auto* target = reinterpret_cast<__m128i*>(to + at);
    for (std::size_t part = 0; part < line / sizeof(__m128i); ++part) {
      _mm_stream_si128(target + part, _mm_loadu_si128(source + part));
    }
  }
  std::memcpy(to + end, from + end, size - end);
  // No ordinary release orders streaming stores.
  _mm_sfence();
}

#else

bool is_streaming_faster() noexcept { return false; }

void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::memcpy(to, from, size);
}

#endif

// Returns the elements of a plain, contiguous torch tensor on the host.
std::optional<Elements> contiguous_elements(nb::handle tensor) {
  if (library_of(tensor) != Library::torch) return std::nullopt;
  std::optional<Elements> elements = plain_torch_elements(tensor);
  if (!elements || elements->device || elements->empty() || !elements->is_row_major()) {
    return std::nullopt;
  }
  return elements;
}

bool stack_streaming(nb::handle samples, nb::handle out) {
  constexpr std::size_t smallest_sample = 16 << 10;
  if (!is_streaming_faster()) return false;
  const auto all = nb::steal<nb::tuple>(checked(PySequence_Tuple(samples.ptr())).release());
  const std::optional<Elements> batch = contiguous_elements(out);
  if (!batch || batch->shape.empty() || std::cmp_not_equal(batch->shape[0], all.size())) {
    return false;
  }
  const std::size_t size = static_cast<std::size_t>(batch->span()) / all.size();
  if (size < smallest_sample) return false;
  std::vector<const std::byte*> sources;
  for (const nb::handle sample : all) {
    const std::optional<Elements> elements = contiguous_elements(sample);
    if (!elements || elements->dtype != batch->dtype ||
        dims(elements->shape) != Dims(dims(batch->shape).subspan(1))) {
      return false;
    }
    sources.push_back(elements->data);
  }
  const WithoutGil unlocked;
  for (std::size_t index = 0; index < sources.size(); ++index) {
    copy_streaming(batch->data + index * size, sources[index], size);
  }
  return true;
}

}  // namespace

void bind_stacking(nb::module_& module) {
  module.def("_stack_streaming", stack_streaming, nb::arg("samples"), nb::arg("out"));
}

}  // namespace tensorlease::python
