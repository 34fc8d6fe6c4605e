// Times a back end's calls without waiting for them.
#pragma once

#include <chrono>
#include <vector>

namespace fheaccel {

class Clock {
 public:
  virtual ~Clock() = default;

  // Notes the moment at which the calls made so far will have finished.
  virtual void mark() = 0;
  // Waits for the marks, and gives them all in the seconds of now().
  virtual const std::vector<double>& read() = 0;

  static double now() {
    const auto since_epoch = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(since_epoch).count();
  }
};

// For calls that have finished when they return.
class HostClock final : public Clock {
 public:
  void mark() override { marks_.push_back(now()); }
  const std::vector<double>& read() override { return marks_; }

 private:
  std::vector<double> marks_;
};

}  // namespace fheaccel
