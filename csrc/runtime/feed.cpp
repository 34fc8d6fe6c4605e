#include "runtime/feed.h"

#include <algorithm>
#include <list>

#include "kernels/cuda/stream.h"

namespace fheaccel {
namespace {

using cuda::check;

class CudaFeed final : public Feed, public std::enable_shared_from_this<CudaFeed> {
 public:
  CudaFeed(RingPtr ring, cuda::Queue queue, size_t ahead_limbs)
      : ring_(std::move(ring)), queue_(queue), ahead_limbs_(ahead_limbs) {}
  ~CudaFeed() override { cudaStreamSynchronize(copies_.get()); }

  std::shared_ptr<PinnedPoly> pin(const Poly& poly) override {
    if (poly.log_size() != ring_->log_n() || poly.ring()->primes() != ring_->primes()) {
      throw std::invalid_argument("the rings differ");
    }
    const cuda::DeviceScope scope(queue_.device);
    const auto pinned = std::make_shared<Pinned>();
    pinned->feed = shared_from_this();
    pinned->basis = poly.basis();
    pinned->memory = cuda::allocate_pinned_memory(poly.basis().size() * limb_bytes());
    poly.download(reinterpret_cast<Word*>(pinned->memory.get()));
    return pinned;
  }

 private:
  struct Pinned final : PinnedPoly {
    ~Pinned() override { cudaStreamSynchronize(feed->copies_.get()); }
    Poly fetch(const Basis& wanted) const override { return feed->fetch(*this, wanted); }

    std::shared_ptr<CudaFeed> feed;
    Basis basis;
    cuda::PinnedMemory memory;
  };
  struct Place {
    std::shared_ptr<Word> limb;
    std::shared_ptr<cuda::Event> vacated;  // Null if it has never been used.
  };
  // The places of one fetch. They are given up when the last call that reads them has been made.
  struct Visit {
    ~Visit() { feed->vacate(*this); }

    std::shared_ptr<CudaFeed> feed;
    std::shared_ptr<cuda::Event> over;
    std::list<Place> places;
  };

  size_t limb_bytes() const { return sizeof(Word) << ring_->log_n(); }

  Poly fetch(const Pinned& pinned, const Basis& basis) {
    const cuda::DeviceScope scope(queue_.device);
    const cuda::Event arrived = cuda::make_event();
    const std::shared_ptr<Visit> visit(
        new Visit{shared_from_this(), std::make_shared<cuda::Event>(cuda::make_event()), {}});
    Poly poly(ring_, ring_->log_n());
    std::shared_ptr<cuda::Event> awaited;
    for (int prime : basis) {
      const size_t row =
          std::find(pinned.basis.begin(), pinned.basis.end(), prime) - pinned.basis.begin();
      if (row == pinned.basis.size()) throw std::invalid_argument("a polynomial lacks a limb");
      const Place& place = occupy(*visit);
      if (place.vacated && place.vacated != awaited) {
        awaited = place.vacated;
        check(cudaStreamWaitEvent(copies_.get(), awaited->get(), 0));
      }
      check(cudaMemcpyAsync(place.limb.get(), pinned.memory.get() + row * limb_bytes(),
                            limb_bytes(), cudaMemcpyHostToDevice, copies_.get()));
      poly.add_limb(prime, {visit, place.limb.get()});
      ring_->kernels()->upload(place.limb.get(), nullptr, 0);  // So that a profile sees a new limb.
    }
    check(cudaEventRecord(arrived.get(), copies_.get()));
    check(cudaStreamWaitEvent(queue_.stream, arrived.get(), 0));
    return poly;
  }

  // The place that has been vacant the longest, unless that is not long enough.
  const Place& occupy(Visit& visit) {
    const std::lock_guard lock(mutex_);
    if (vacant_.size() <= ahead_limbs_) vacant_.push_front({pool_->take(ring_->log_n()), nullptr});
    visit.places.splice(visit.places.end(), vacant_, vacant_.begin());
    return visit.places.back();
  }

  void vacate(Visit& visit) noexcept {
    try {
      const cuda::DeviceScope scope(queue_.device);
      check(cudaEventRecord(visit.over->get(), queue_.stream));
    } catch (const DeviceFailure&) {
      // The device has failed, and its next call will say so.
    }
    for (Place& place : visit.places) place.vacated = visit.over;
    const std::lock_guard lock(mutex_);
    vacant_.splice(vacant_.end(), visit.places);
  }

  const RingPtr ring_;
  const cuda::Queue queue_;
  const size_t ahead_limbs_;
  // Not the ring's, whose free limbs may still have readers.
  const std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(ring_->backend());
  const cuda::OwnedStream copies_ = cuda::make_stream();
  std::mutex mutex_;
  std::list<Place> vacant_;
};

}  // namespace

std::shared_ptr<Feed> make_feed(RingPtr ring, size_t ahead_limbs) {
  const cuda::Queue queue = cuda::queue_of(*ring->backend());
  const cuda::DeviceScope scope(queue.device);
  return std::make_shared<CudaFeed>(std::move(ring), queue, ahead_limbs);
}

}  // namespace fheaccel
