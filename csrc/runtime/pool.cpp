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

size_t Pool::stride(int log_size) { return (size_t{1} << log_size) + kGapWords; }

std::shared_ptr<Word> Pool::take(int log_size, size_t limbs) {
  size_t rounded = 1;
  while (rounded < limbs) rounded *= 2;
  const size_t words = rounded * stride(log_size);
  std::unique_lock lock(mutex_);
  SizeClass& size_class = classes_[words];
  if (size_class.free.empty()) grow(size_class, words, kFirstSlabLimbs / rounded);
  Word* block = size_class.free.back();
  size_class.free.pop_back();
  lock.unlock();
  return {block, [pool = shared_from_this(), &size_class](Word* released) {
            const std::lock_guard guard(pool->mutex_);
            size_class.free.push_back(released);
          }};
}

size_t Pool::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const Slab& slab : slabs_) bytes += slab.bytes;
  return bytes;
}

bool Pool::owns(const Word* limb) const {
  const std::lock_guard lock(mutex_);
  return std::any_of(slabs_.begin(), slabs_.end(), [&](const Slab& slab) {
    return reinterpret_cast<uintptr_t>(limb) - reinterpret_cast<uintptr_t>(slab.memory) <
           slab.bytes;
  });
}

void Pool::grow(SizeClass& size_class, size_t block_words, size_t least_blocks) {
  const size_t block_bytes = block_words * sizeof(Word);
  const size_t doubling = std::min(size_class.blocks, kMaxSlabBytes / block_bytes);
  const size_t count = std::max({doubling, least_blocks, size_t{1}});
  // Room first: neither recording the slab nor returning a block may throw.
  slabs_.reserve(slabs_.size() + 1);
  size_class.free.reserve(size_class.blocks + count);
  Word* memory = static_cast<Word*>(backend_->allocate(count * block_bytes));
  slabs_.push_back({memory, count * block_bytes});
  size_class.blocks += count;
  for (size_t i = count; i-- > 0;) size_class.free.push_back(memory + i * block_words);
}

}  // namespace fheaccel
