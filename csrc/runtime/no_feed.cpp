#include "runtime/feed.h"

namespace fheaccel {

std::shared_ptr<Feed> make_feed(RingPtr, size_t) {
  throw std::invalid_argument("the ring is not on a GPU");
}

}  // namespace fheaccel
