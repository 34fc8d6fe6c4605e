#include "runtime/pool.h"

#include <algorithm>

namespace fheaccel {

// Kernels read many limbs at the same offset; the gap puts those words in different cache sets.
constexpr size_t kGapWords = 96;
constexpr size_t kFirstSlabLimbs = 16;
constexpr size_t kMaxSlabBytes = size_t{64} << 20;

Pool::~Pool() {
  for (const Slab& slab : slabs_) backend_->release(slab.memory, slab.bytes);
}

std::shared_ptr<Word> Pool::take(int log_size) {
  std::unique_lock lock(mutex_);
  std::vector<Word*>& free = classes_[log_size].free;
  if (free.empty()) grow(log_size);
  Word* limb = free.back();
  free.pop_back();
  lock.unlock();
  return {limb, [pool = shared_from_this(), log_size](Word* released) {
            const std::lock_guard guard(pool->mutex_);
            pool->classes_[log_size].free.push_back(released);
          }};
}

size_t Pool::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const Slab& slab : slabs_) bytes += slab.bytes;
  return bytes;
}

void Pool::grow(int log_size) {
  SizeClass& size_class = classes_[log_size];
  const size_t stride = (size_t{1} << log_size) + kGapWords, limb_bytes = stride * sizeof(Word);
  const size_t count = std::clamp(size_class.limbs, kFirstSlabLimbs, kMaxSlabBytes / limb_bytes);
  // Room first: neither recording the slab nor returning a limb may throw.
  slabs_.reserve(slabs_.size() + 1);
  size_class.free.reserve(size_class.limbs + count);
  Word* memory = static_cast<Word*>(backend_->allocate(count * limb_bytes));
  slabs_.push_back({memory, count * limb_bytes});
  size_class.limbs += count;
  for (size_t i = count; i-- > 0;) size_class.free.push_back(memory + i * stride);
}

}  // namespace fheaccel
