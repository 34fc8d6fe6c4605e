// NCCL's communicator is a non-blocking one: no call into it waits for a peer, so abort() can
// always take its turn between two polls.
#include "runtime/nccl.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>

#include "kernels/cuda/stream.h"
#include "runtime/nccl_library.h"

namespace fheaccel {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// start() waits only if the device is this many transfers behind.
constexpr uint64_t kEvents = 256;
// How long the destructor waits for each unfinished transfer, and then for NCCL to flush.
constexpr auto kTransferPatience = 30s;
constexpr auto kFlushPatience = 5s;

// Returns false if it runs out of patience.
template <class Condition>
bool poll_until(Condition condition, Clock::duration patience = Clock::duration::max()) {
  for (const auto begin = Clock::now(); !condition();) {
    const auto waited = Clock::now() - begin;
    if (waited > patience) return false;
    // Queuing a transfer takes less time than the shortest sleep; connecting takes far more.
    waited < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(1ms);
  }
  return true;
}

class Link final : public NcclCommunicator, public std::enable_shared_from_this<Link> {
 public:
  Link(RingPtr ring, cuda::Queue backend, int rank, int size)
      : NcclCommunicator(rank, size), ring_(std::move(ring)), backend_(backend) {
    for (cuda::Event& event : events_) event = cuda::make_event();
  }

  // Ends with an abort even when all went well: ncclCommDestroy may wait for the other ranks.
  ~Link() override {
    try {
      if (queued_ > 0 && !aborted_) flush();
    } catch (const DeviceFailure&) {
      // Nothing more can be delivered.
    }
    abort();
  }

  void connect(const std::string& unique_id) override {
    nccl::UniqueId id;
    if (unique_id.size() != sizeof id) throw std::invalid_argument("that is not an NCCL id");
    std::memcpy(&id, unique_id.data(), sizeof id);
    const std::lock_guard turn(turn_mutex_);
    require_alive();
    if (started_ > 0) throw std::invalid_argument("the link is connected already");
    const cuda::DeviceScope scope(backend_.device);
    started_ = 1;
    abort_on_failure([&] {
      nccl::Config config;
      call([&] { return nccl_.init_rank(&handle_, size(), id, rank(), &config); });
      poll_until([&] { return is_idle(); });
    });
    const std::lock_guard lock(count_mutex_);
    queued_ = finished_ = 1;
  }

  Wait start(std::vector<Message> sends, std::vector<Message> receives) override {
    const std::lock_guard turn(turn_mutex_);
    require_alive();
    if (queued_ == 0) throw std::invalid_argument("the link is not connected");
    if (sends.empty() && receives.empty()) return [] {};
    const cuda::DeviceScope scope(backend_.device);
    const auto transfer = std::make_shared<Transfer>(shared_from_this(), started_);
    transfer->sends = std::move(sends);
    transfer->receives = std::move(receives);
    ++started_;
    abort_on_failure([&] { enqueue(*transfer); });
    return [transfer] { transfer->wait(); };
  }

  void abort() override {
    aborted_ = true;
    const std::lock_guard lock(handle_mutex_);
    // NCCL selects the device itself, and this has to work even after a fault there.
    if (handle_) nccl_.abort(std::exchange(handle_, nullptr));
  }

  std::pair<uint64_t, uint64_t> progress() override {
    // A thread that holds the handle is about to see any error itself.
    if (const std::unique_lock lock(handle_mutex_, std::try_to_lock); lock && handle_) {
      nccl::check(state());
    }
    if (aborted_) {
      const uint64_t all = started_;
      return {all, all};
    }
    const cuda::DeviceScope scope(backend_.device);
    const std::lock_guard lock(count_mutex_);
    while (finished_ < queued_) {
      const cudaError_t status = cudaEventQuery(event(finished_));
      if (status == cudaErrorNotReady) {
        cudaGetLastError();  // Or this thread's next launch might take it for its own.
        break;
      }
      cuda::check(status);
      ++finished_;
    }
    return {started_, finished_};
  }

 private:
  // Holds the messages' memory until the back end's stream has been made to wait for them.
  struct Transfer {
    Transfer(std::shared_ptr<Link> link, uint64_t number) : link(std::move(link)), number(number) {}

    ~Transfer() {
      try {
        if (!joined) link->join(number);
      } catch (const DeviceFailure&) {
        link->abort();  // The only other way to keep NCCL off the memory.
      }
    }

    void wait() {
      if (!joined) link->join(number);
      joined = true;
      sends.clear();
      receives.clear();
      link->require_alive();
    }

    const std::shared_ptr<Link> link;
    const uint64_t number;
    std::vector<Message> sends, receives;
    bool joined = false;
  };

  cudaEvent_t event(uint64_t transfer) const { return events_[transfer % kEvents].get(); }

  void enqueue(const Transfer& transfer) {
    if (transfer.number > kEvents) {
      cuda::check(cudaEventSynchronize(event(transfer.number)));
      const std::lock_guard lock(count_mutex_);
      finished_ = std::max<uint64_t>(finished_, transfer.number - kEvents + 1);
    }
    cuda::check(cudaEventRecord(produced_.get(), backend_.stream));
    cuda::check(cudaStreamWaitEvent(stream_.get(), produced_.get()));
    call([&] { return group(transfer); });
    // Until then NCCL's kernel is not in the stream, and the event would come before it.
    poll_until([&] { return is_idle(); });
    cuda::check(cudaEventRecord(event(transfer.number), stream_.get()));
    ++queued_;
  }

  // Ends the group even after an error, or this thread's later calls would fall into it.
  nccl::Result group(const Transfer& transfer) {
    nccl::check(nccl_.group_start());
    nccl::Result failure = nccl::kSuccess;
    const auto add = [&](auto function, const std::vector<Message>& messages) {
      for (const auto& [peer, words, count] : messages) {
        const auto result =
            function(words.get(), count, nccl::kUint32, peer, handle_, stream_.get());
        if (!failure && result != nccl::kInProgress) failure = result;
      }
    };
    add(nccl_.send, transfer.sends);
    add(nccl_.receive, transfer.receives);
    const nccl::Result result = nccl_.group_end();
    return failure ? failure : result;
  }

  // Orders the back end's later calls after a transfer.
  void join(uint64_t transfer) {
    if (transfer < finished_) return;  // Its event may be another's by now.
    const cuda::DeviceScope scope(backend_.device);
    cuda::check(cudaStreamWaitEvent(backend_.stream, event(transfer)));
  }

  // A send whose kernel has ended may still be in NCCL's buffers, where an abort would drop it.
  void flush() {
    const cuda::DeviceScope scope(backend_.device);
    while (finished_ < queued_) {
      const uint64_t before = finished_;
      if (!poll_until([&] { return progress().second > before; }, kTransferPatience)) return;
    }
    call([&] { return nccl_.finalize(handle_); });
    poll_until([&] { return is_idle(); }, kFlushPatience);
  }

  // With handle_mutex_ held.
  nccl::Result state() const {
    nccl::Result state;
    nccl::check(nccl_.async_error(handle_, &state));
    return state;
  }

  bool is_idle() {
    return call([&] { return state(); }) == nccl::kSuccess;
  }

  template <class Call>
  nccl::Result call(Call use_handle) {
    const std::lock_guard lock(handle_mutex_);
    require_alive();
    const nccl::Result result = use_handle();
    nccl::check(result);
    return result;
  }

  // After a failure the ranks are out of step, and NCCL may still hold the messages' memory.
  template <class Body>
  void abort_on_failure(Body body) {
    try {
      body();
    } catch (...) {
      abort();
      throw;
    }
  }

  void require_alive() const {
    if (aborted_) throw DeviceFailure("the link between the ranks was aborted; restart them all");
  }

  const nccl::Library& nccl_ = nccl::library();
  const RingPtr ring_;  // Owns the back end's stream.
  const cuda::Queue backend_;
  const cuda::OwnedStream stream_ = cuda::make_stream();
  const cuda::Event produced_ = cuda::make_event();
  std::array<cuda::Event, kEvents> events_;

  std::mutex turn_mutex_;    // One connect() or start() at a time. Only this one is held for long.
  std::mutex handle_mutex_;  // An abort frees the handle.
  std::mutex count_mutex_;   // Held to advance finished_.
  nccl::Handle handle_ = nullptr;
  std::atomic<bool> aborted_ = false;
  // Transfers are numbered from 0, which is connect(). A queued one has its event recorded.
  std::atomic<uint64_t> started_ = 0, queued_ = 0, finished_ = 0;
};

}  // namespace

std::shared_ptr<NcclCommunicator> make_nccl_communicator(RingPtr ring, int rank, int size) {
  if (rank < 0 || rank >= size) throw std::invalid_argument("ranks run from 0 to size - 1");
  const cuda::Queue backend = cuda::queue_of(*ring->backend());
  const cuda::DeviceScope scope(backend.device);
  return std::make_shared<Link>(std::move(ring), backend, rank, size);
}

}  // namespace fheaccel
