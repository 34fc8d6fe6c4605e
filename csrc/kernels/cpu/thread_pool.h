#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/backend.h"

namespace fheaccel::cpu {

// Runs loops on the calling thread and threads - 1 workers. OpenMP would share a runtime, and its
// settings, with PyTorch, and hangs after a fork.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shared_->workers.size()) + 1; }

  // Calls task(0) to task(count - 1), which must not throw. One caller at a time.
  void for_each(size_t count, const std::function<void(size_t)>& task);
  // From now on, after each task.
  void wipe_stacks(bool must) { wipes_stacks_ = must; }

 private:
  struct Loop;
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<uint64_t> generation{0};
    std::shared_ptr<Loop> loop;  // Null tells the workers to stop.
    std::vector<std::thread> workers;
  };

  void publish(std::shared_ptr<Loop> loop);
  void work();

  std::unique_ptr<Shared> shared_;
  pid_t owner_;
  bool wipes_stacks_ = false;
};

// Those of a back end from make_cpu_backend, for work between its calls.
ThreadPool& threads_of(Backend& backend);

}  // namespace fheaccel::cpu
