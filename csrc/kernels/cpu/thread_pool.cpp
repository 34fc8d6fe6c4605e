#include "kernels/cpu/thread_pool.h"

#include <unistd.h>

#include <chrono>

#include "kernels/wipe.h"

namespace fheaccel::cpu {

// The next kernel usually comes sooner than a sleeping worker would wake.
constexpr std::chrono::microseconds kSpinTime{300};

struct ThreadPool::Loop {
  const std::function<void(size_t)>& task;
  const size_t count;
  const bool wipes_stacks;
  std::atomic<size_t> next{0}, finished{0};

  Loop(const std::function<void(size_t)>& task, size_t count, bool wipes_stacks)
      : task(task), count(count), wipes_stacks(wipes_stacks) {}

  void drain() {
    for (size_t i; (i = next++) < count; ++finished) {
      task(i);
      if (wipes_stacks) wipe_stack();
    }
  }
};

ThreadPool::ThreadPool(int threads) : shared_(std::make_unique<Shared>()), owner_(getpid()) {
  shared_->workers.reserve(threads);
  try {
    for (int i = 1; i < threads; ++i) shared_->workers.emplace_back([this] { work(); });
  } catch (const std::exception&) {
    // The system allows no more threads; those that started share the work.
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() != owner_) {
    // A forked child has no workers to join, and its copy of their lock may be held.
    static_cast<void>(shared_.release());
    return;
  }
  publish(nullptr);
  for (std::thread& worker : shared_->workers) worker.join();
}

void ThreadPool::for_each(size_t count, const std::function<void(size_t)>& task) {
  const auto loop = std::make_shared<Loop>(task, count, wipes_stacks_);
  if (count > 1 && size() > 1 && getpid() == owner_) publish(loop);
  loop->drain();
  while (loop->finished < count) std::this_thread::yield();
}

void ThreadPool::publish(std::shared_ptr<Loop> loop) {
  const std::lock_guard lock(shared_->mutex);
  shared_->loop = std::move(loop);
  ++shared_->generation;
  shared_->changed.notify_all();
}

void ThreadPool::work() {
  for (uint64_t seen = 0;;) {
    const auto has_news = [&] { return shared_->generation != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!has_news() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(shared_->mutex);
    shared_->changed.wait(lock, has_news);
    seen = shared_->generation;
    const std::shared_ptr<Loop> loop = shared_->loop;
    lock.unlock();
    if (!loop) return;
    loop->drain();
  }
}

}  // namespace fheaccel::cpu
