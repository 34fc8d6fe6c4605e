// A forked child has only the thread that forked. Whatever another held stays locked there, and
// half changed, so a fork waits for such work to end, and keeps more from starting.
#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <thread>

namespace fheaccel {

// No other thread forks while one lives. The thread that forks may hold Python's lock, so the work
// must not need that.
class NoFork {
 public:
  NoFork() { enter(); }
  ~NoFork() { leave(); }
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;

 private:
  friend class ForkSafeMutex;

  static void enter() {
    if (depth_++ > 0) return;
    for (++working_; forking_ > 0; ++working_) {
      for (--working_; forking_ > 0;) std::this_thread::yield();
    }
  }

  static void leave() {
    if (--depth_ == 0) --working_;
  }

  static void before_fork() {
    for (++forking_; working_ > 0;) std::this_thread::yield();
  }

  static inline std::atomic<int> working_{0}, forking_{0};
  static inline thread_local int depth_ = 0;
  static inline const int registered_ =
      pthread_atfork(before_fork, [] { --forking_; }, [] { working_ = forking_ = 0; });
};

// Free in every child.
class ForkSafeMutex {
 public:
  void lock() {
    NoFork::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    NoFork::leave();
  }

 private:
  std::mutex mutex_;
};

}  // namespace fheaccel
