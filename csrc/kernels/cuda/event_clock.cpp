#include "kernels/cuda/event_clock.h"

#include <deque>

namespace fheaccel::cuda {
namespace {

// mark() waits only if the device is this many marks behind.
constexpr size_t kEvents = 4096;

class EventClock final : public Clock {
 public:
  explicit EventClock(Queue queue) : queue_(queue) {
    const DeviceScope scope(queue_.device);
    record(timed_event());
    check(cudaEventSynchronize(events_.front().get()));
    latest_ = now();
  }

  void mark() override {
    const DeviceScope scope(queue_.device);
    record(events_.size() < kEvents ? timed_event() : read_next());
  }

  const std::vector<double>& read() override {
    const DeviceScope scope(queue_.device);
    while (events_.size() > 1) read_next();
    return marks_;
  }

 private:
  static Event timed_event() {
    cudaEvent_t event;
    check(cudaEventCreate(&event));
    return Event(event);
  }

  void record(Event event) {
    check(cudaEventRecord(event.get(), queue_.stream));
    events_.push_back(std::move(event));
  }

  // From one event to the next, since a float of milliseconds cannot resolve a long run. Returns
  // the earlier one, which is no longer needed.
  Event read_next() {
    float milliseconds;
    check(cudaEventSynchronize(events_[1].get()));
    check(cudaEventElapsedTime(&milliseconds, events_[0].get(), events_[1].get()));
    marks_.push_back(latest_ += milliseconds * 1e-3);
    Event spent = std::move(events_.front());
    events_.pop_front();
    return spent;
  }

  const Queue queue_;
  std::deque<Event> events_;  // The first has been read, and was at `latest_`.
  double latest_;
  std::vector<double> marks_;
};

}  // namespace

std::unique_ptr<Clock> make_event_clock(Queue queue) { return std::make_unique<EventClock>(queue); }

}  // namespace fheaccel::cuda
