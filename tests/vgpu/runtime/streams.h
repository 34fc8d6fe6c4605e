// Streams, events and graphs. Work is a graph of tasks, and a task runs only when the host waits
// for it or for something after it: as late as CUDA allows.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "runtime/support.h"

namespace vgpu {

using Work = std::function<void()>;

struct Task {
  u64 number;  // in order of submission
  Work work;   // may be empty
  std::vector<std::shared_ptr<Task>> after;
  bool done = false, polled = false;
};
using TaskPtr = std::shared_ptr<Task>;

struct Capture {
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::vector<TaskPtr> tasks;
  bool invalid = false, ended = false;
};

}  // namespace vgpu

// The CUDA headers leave these types for the runtime to define.
struct CUstream_st {
  bool blocking;  // ordered with the default stream
  vgpu::TaskPtr last;
  std::shared_ptr<vgpu::Capture> capture;
  vgpu::TaskPtr last_captured;
};

struct CUevent_st {
  bool timed;
  vgpu::TaskPtr task;
  std::shared_ptr<vgpu::Capture> capture;
  std::shared_ptr<double> milliseconds;
};

struct CUgraph_st {
  std::vector<vgpu::Work> steps;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

namespace vgpu {

class Streams {
 public:
  cudaStream_t create(bool blocking);
  void destroy(cudaStream_t handle);

  void submit(cudaStream_t handle, Work work);
  void record(cudaEvent_t event, cudaStream_t handle);
  void wait(cudaStream_t handle, cudaEvent_t event);

  // What the host would have to wait for; null if nothing was submitted.
  TaskPtr pending(cudaStream_t handle);
  TaskPtr pending(cudaEvent_t event);
  void finish(const TaskPtr& task);
  void finish_all();
  bool poll(const TaskPtr& task);  // not ready when first asked, so that polling loops end

  void begin_capture(cudaStream_t handle, cudaStreamCaptureMode mode);
  cudaGraph_t end_capture(cudaStream_t handle);
  cudaStreamCaptureStatus capture_status(cudaStream_t handle);
  void refuse_during_capture(const char* what, bool even_relaxed = false);

 private:
  CUstream_st& find(cudaStream_t handle);
  TaskPtr append(CUstream_st& stream, Work work, TaskPtr other = nullptr);

  CUstream_st default_ = {};
  std::set<cudaStream_t> streams_;
  TaskPtr orphans_;  // after all that destroyed streams left unfinished
  u64 submitted_ = 0;
};

}  // namespace vgpu
