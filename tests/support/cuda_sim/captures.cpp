// SPDX-License-Identifier: Apache-2.0
// Simulates stream captures, and the rules by which other calls invalidate them.
#include "support/cuda_sim/captures.hpp"

#include <algorithm>

#include "support/cuda_sim/memory.hpp"

namespace cuda_sim {
namespace {

using Captures = std::vector<std::shared_ptr<Capture>>;

Captures& open_captures() { return lasting<Captures>(); }

thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// The headers call these "potentially unsafe", and name only some of them.
constexpr std::array<std::string_view, 18> unsafe_in_capture{
    "cuEventQuery",        "cuEventSynchronize", "cuIpcCloseMemHandle", "cuIpcOpenEventHandle",
    "cuIpcOpenMemHandle",  "cuMemAlloc",         "cuMemAllocHost",      "cuMemAllocManaged",
    "cuMemFree",           "cuMemFreeHost",      "cuMemHostAlloc",      "cuMemHostRegister",
    "cuMemHostUnregister", "cuMemcpy",           "cuMemcpyDtoH",        "cuMemcpyHtoD",
    "cuStreamQuery",       "cuStreamSynchronize"};

template <typename Predicate>
void invalidate_all(Predicate forbids, CUresult error) {
  bool any = false;
  for (const auto& capture : open_captures()) {
    if (!forbids(*capture)) continue;
    capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    any = true;
  }
  expect(!any, error);
}

// Returns whether `stream` is the legacy stream, and would wait for a stream of the capture.
bool would_depend_on(const Stream& stream, const Capture& capture) {
  return stream.kind == Stream::Kind::legacy &&
         std::any_of(capture.streams.begin(), capture.streams.end(),
                     [&](const auto& other) { return are_ordered(stream, *other); });
}

// Says what a query reports. It fails like any other use of the stream, but invalidates nothing.
CUstreamCaptureStatus capture_status(const Stream& stream) {
  for (const auto& capture : open_captures()) {
    expect(!would_depend_on(stream, *capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  return stream.capture ? stream.capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
}

std::shared_ptr<Capture> end_capture(const Stream& origin) {
  auto capture = origin.capture;
  for (const auto& stream : capture->streams) stream->capture = nullptr;
  std::erase(open_captures(), capture);
  return capture;
}

}  // namespace

void invalidate(Capture& capture, CUresult error) {
  capture.status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  throw Refusal{error};
}

bool is_capturing(const Stream& stream) {
  invalidate_all([&](const Capture& capture) { return would_depend_on(stream, capture); },
                 CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) return false;
  expect(stream.capture->status == CU_STREAM_CAPTURE_STATUS_ACTIVE,
         CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return true;
}

void capture_work(Stream& stream, Work work) {
  Node node{std::move(work), {}};
  for (const Range* range : node.work.uses) {
    if (range != nullptr) node.buffers[range->buffer_id] = range->base;
  }
  stream.capture->graph.push_back(std::move(node));
  ++stream.capture->positions[stream.id][stream.id];
}

CapturePoint capture_point(const Stream& stream) {
  return {stream.capture, stream.capture->positions[stream.id]};
}

void join_capture(Stream& stream, const CapturePoint& point) {
  const auto capture = point.capture.lock();
  expect(capture != nullptr);
  if (stream.kind == Stream::Kind::legacy) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!is_capturing(stream)) {
    stream.capture = capture;
    capture->streams.push_back(stream.shared_from_this());
  } else if (stream.capture != capture) {
    capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  NodeCounts& position = capture->positions[stream.id];
  for (const auto& [id, count] : point.position) position[id] = std::max(position[id], count);
}

void abandon_capture(const Stream& stream) {
  if (stream.capture && stream.capture->streams.front().get() == &stream) end_capture(stream);
}

void refuse_if_capturing(const Stream& stream) {
  if (is_capturing(stream)) invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void refuse_if_capturing_on(int device) {
  invalidate_all([&](const Capture& capture) { return capture.streams.front()->device == device; },
                 CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void refuse_if_unsafe_in_capture(std::string_view call) {
  if (open_captures().empty() || thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
      std::count(unsafe_in_capture.begin(), unsafe_in_capture.end(), call) == 0) {
    return;
  }
  const auto forbids = [](const Capture& capture) {
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
               : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                     thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  invalidate_all(forbids, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void refuse_captured_event(const CapturePoint& point) {
  const auto capture = point.capture.lock();
  expect(capture != nullptr);
  invalidate(*capture, CUDA_ERROR_CAPTURED_EVENT);
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return api(Needs::no_fault, [&] {
    const auto stream = find_stream(handle);
    expect(stream->kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    expect(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>(Capture{mode, {stream}});
    open_captures().push_back(stream->capture);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return api(Needs::no_fault, [&] {
    const auto stream = find_stream(handle);
    out(graph) = nullptr;
    expect(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (stream->capture->streams.front() != stream) {
      invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    const auto capture = end_capture(*stream);
    expect(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
               capture->thread == std::this_thread::get_id(),
           CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    expect(capture->status == CU_STREAM_CAPTURE_STATUS_ACTIVE,
           CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    std::size_t joined = 0;
    for (const auto& [id, count] : capture->positions[stream->id]) joined += count;
    expect(joined == capture->graph.size(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    add_graph(capture->handle, std::move(capture->graph));
    *graph = capture->handle;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return api(Needs::init, [&] { out(status) = capture_status(*find_stream(stream)); });
}

// Nodes have no handles here, so a stream never reports any dependencies.
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edges, size_t* count) {
  return api(Needs::init, [&] {
    const auto stream = find_stream(handle);
    out(status) = capture_status(*stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id != nullptr) *id = stream->capture->id;
    if (graph != nullptr) *graph = stream->capture->handle;
    if (dependencies != nullptr) *dependencies = nullptr;
    if (edges != nullptr) *edges = nullptr;
    if (count != nullptr) *count = 0;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api(Needs::init, [&] { std::swap(out(mode), thread_capture_mode); });
}
