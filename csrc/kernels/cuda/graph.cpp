#include "kernels/cuda/graph.h"

#include <algorithm>

namespace fheaccel::cuda {
namespace {

using Definition = Owned<cudaGraph_t, cudaGraphDestroy>;

// On a stream of its own, and for this thread only, so that no other work is caught or refused.
Definition define(const Launches& launches, std::byte* tables) {
  const OwnedStream stream = make_stream();
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  try {
    launches.launch(stream.get(), tables);
  } catch (...) {
    if (cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream.get(), &graph));
  return Definition(graph);
}

struct Instance {
  cudaStream_t stream;
  DeviceMemory tables;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;

  ~Instance() { cudaStreamSynchronize(stream); }
};

}  // namespace

Graph make_graph(int device, Stream& stream, const Launches& launches) {
  const auto instance = std::make_shared<Instance>();
  instance->stream = stream;
  instance->tables = allocate_device_memory(std::max<size_t>(launches.bytes(), 1));
  launches.upload(stream, instance->tables.get());
  cudaGraphExec_t graph;
  check(cudaGraphInstantiate(&graph, define(launches, instance->tables.get()).get(), 0));
  instance->graph.reset(graph);
  const auto launch = [device, instance] {
    const DeviceScope scope(device);
    check(cudaGraphLaunch(instance->graph.get(), instance->stream));
  };
  return {launch, launches.bytes()};
}

}  // namespace fheaccel::cuda
