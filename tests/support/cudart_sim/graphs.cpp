// SPDX-License-Identifier: Apache-2.0
// Captures streams, and launches the graphs.
#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

extern "C" {

CUresult cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return api(Needs::context, [&] { DRIVER(cuStreamBeginCapture, stream, mode); });
}

CUresult cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  return api(Needs::context, [&] { DRIVER(cuStreamEndCapture, stream, graph); });
}

CUresult cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return api(Needs::context, [&] { DRIVER(cuStreamIsCapturing, stream, status); });
}

CUresult cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                  CUgraph* graph, const CUgraphNode** dependencies,
                                  const CUgraphEdgeData** edges, size_t* count) {
  return api(Needs::context, [&] {
    DRIVER(cuStreamGetCaptureInfo_v3, stream, status, id, graph, dependencies, edges, count);
  });
}

// Programs that were built with CUDA 12 call this variant.
CUresult cudaStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                     CUgraph* graph, const CUgraphNode** dependencies,
                                     size_t* count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, dependencies, nullptr, count);
}

CUresult cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api(Needs::init, [&] { DRIVER(cuThreadExchangeStreamCaptureMode, mode); });
}

CUresult cudaGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return api(Needs::context, [&] { DRIVER(cuGraphGetNodes, graph, nodes, count); });
}

CUresult cudaGraphDestroy(CUgraph graph) {
  return api(Needs::context, [&] { DRIVER(cuGraphDestroy, graph); });
}

CUresult cudaGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                       unsigned long long flags) {
  return api(Needs::context,
             [&] { DRIVER(cuGraphInstantiateWithFlags, executable, graph, flags); });
}

CUresult cudaGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

CUresult cudaGraphLaunch(CUgraphExec executable, CUstream stream) {
  return api(Needs::context, [&] { DRIVER(cuGraphLaunch, executable, stream); });
}

CUresult cudaGraphExecDestroy(CUgraphExec executable) {
  return api(Needs::context, [&] { DRIVER(cuGraphExecDestroy, executable); });
}
}
