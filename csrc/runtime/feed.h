// Polynomials that stay in the host's pinned memory, and visit a GPU for each use.
//
// Copies have a stream of their own, and wait only for their destination's last reader. The host is
// ahead of the GPU, so a copy runs while the kernels before its use do.
#pragma once

#include "runtime/ring.h"

namespace fheaccel {

class PinnedPoly {
 public:
  virtual ~PinnedPoly() = default;
  // Some of its limbs on the GPU, in time for the ring's next call.
  virtual Poly fetch(const Basis& basis) const = 0;
};

class Feed {
 public:
  virtual ~Feed() = default;
  // A copy, which keeps the feed alive. Throws DeviceFailure if no more memory can be pinned.
  virtual std::shared_ptr<PinnedPoly> pin(const Poly& poly) = 0;
};

// Beside the limbs in use, it takes `ahead_limbs` of the GPU's memory: that is how far the copies
// can get ahead. Throws std::invalid_argument unless the ring is on a GPU.
std::shared_ptr<Feed> make_feed(RingPtr ring, size_t ahead_limbs);

}  // namespace fheaccel
