// SPDX-License-Identifier: Apache-2.0
// This file declares stream captures, which collect work in a graph instead of running it.
#pragma once

#include <map>
#include <thread>

#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {

/// A node is a piece of captured work.
struct Node {
  Work work;
  /// The memory may be freed before a launch, so it is named by its buffer IDs and addresses.
  std::map<std::uint64_t, CUdeviceptr> buffers;
};

/// The nodes are in the order of their capture, which respects every dependency between them.
using Graph = std::vector<Node>;

/// Says, for the ID of each stream, how many of its nodes a position in a capture depends on.
using NodeCounts = std::map<std::uint64_t, std::size_t>;

struct Capture {
  CUstreamCaptureMode mode;
  std::vector<std::shared_ptr<Stream>> streams;  // The first one began the capture.
  std::uint64_t id = new_id();
  std::thread::id thread = std::this_thread::get_id();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  CUgraph handle = new_handle<CUgraph>();
  Graph graph = {};
  std::map<std::uint64_t, NodeCounts> positions = {};  // This has an entry for each stream's ID.
};

/// This is what an event holds after it is recorded in a capture.
struct CapturePoint {
  std::weak_ptr<Capture> capture;
  NodeCounts position;
};

/// Fails the call with `error`, and makes the capture fail at its end.
[[noreturn]] void invalidate(Capture& capture, CUresult error);

/// Returns whether work for this stream is captured. Fails the call if the capture is invalid, or
/// if this is the legacy stream and it would depend on a capture.
bool is_capturing(const Stream& stream);
void capture_work(Stream& stream, Work work);
CapturePoint capture_point(const Stream& stream);
/// Makes the stream a part of the point's capture, after that point.
void join_capture(Stream& stream, const CapturePoint& point);
/// Ends the capture that a stream began, because the stream is being destroyed.
void abandon_capture(const Stream& stream);

// Each of these functions refuses what captures forbid, and invalidates those captures.
void refuse_if_capturing(const Stream& stream);
void refuse_if_capturing_on(int device);
void refuse_if_unsafe_in_capture(std::string_view call);
[[noreturn]] void refuse_captured_event(const CapturePoint& point);

/// Gives a finished capture's graph its handle.
void add_graph(CUgraph handle, Graph graph);

}  // namespace cuda_sim
