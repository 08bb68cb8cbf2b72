// SPDX-License-Identifier: Apache-2.0
// Simulates the graphs that captures make. A launch queues a graph's nodes on one stream.
#include "support/cuda_sim/captures.hpp"
#include "support/cuda_sim/memory.hpp"

namespace cuda_sim {
namespace {

template <typename Key>
std::map<Key, Graph>& graphs() {
  return lasting<std::map<Key, Graph>>();
}

template <typename Key>
const Graph& find_graph(Key handle) {
  const auto found = graphs<Key>().find(handle);
  expect(found != graphs<Key>().end());
  return found->second;
}

void require_same_memory(const Node& node) {
  for (const auto& [buffer_id, base] : node.buffers) {
    const Range* const range = range_at(base);
    if (range == nullptr || range->buffer_id != buffer_id) {
      diagnose("a graph was launched after its memory at 0x%llx was taken away", base);
    }
  }
}

}  // namespace

void add_graph(CUgraph handle, Graph graph) { graphs<CUgraph>()[handle] = std::move(graph); }

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return api(Needs::init, [&] {
    if (nodes != nullptr) diagnose("the handles of a graph's nodes are not simulated");
    out(count) = find_graph(graph).size();
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return api(Needs::init, [&] { expect(graphs<CUgraph>().erase(graph) == 1); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return api(Needs::context, [&] {
    const Graph& nodes = find_graph(graph);
    out(executable) = new_handle<CUgraphExec>();
    graphs<CUgraphExec>()[*executable] = nodes;
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return api(Needs::context, [&] {
    const auto stream = find_stream(handle);
    refuse_if_capturing(*stream);
    for (const Node& node : find_graph(executable)) {
      require_same_memory(node);
      enqueue(*stream, node.work);
    }
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return api(Needs::init, [&] { expect(graphs<CUgraphExec>().erase(executable) == 1); });
}
