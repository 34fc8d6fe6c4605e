#include "runtime/pool.h"

#include <algorithm>
#include <set>

#include "kernels/wipe.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fheaccel {
namespace {

// Kernels read many limbs at the same offset; the gap puts those words in different cache sets.
constexpr size_t kGapWords = 96;
constexpr size_t kReadableGapWords = 16;
constexpr size_t kFirstSlabLimbs = 16;
constexpr size_t kMaxSlabBytes = size_t{64} << 20;

// Never destroyed, since a pool may outlive any static object.
struct Registry {
  ForkSafeMutex mutex;
  std::set<Pool*> pools;
}& registry = *new Registry;

}  // namespace

Pool::Pool(std::shared_ptr<Backend> backend, Freed freed)
    : backend_(std::move(backend)), freed_(freed) {
  const std::lock_guard lock(registry.mutex);
  if (freed != Freed::kReplayed) registry.pools.insert(this);
}

Pool::~Pool() {
  {
    const std::lock_guard lock(registry.mutex);
    registry.pools.erase(this);
  }
  for (auto& [words, size_class] : classes_) size_class.free.clear();
  while (!slabs_.empty()) release(slabs_.begin());
}

size_t Pool::stride(int log_size) { return (size_t{1} << log_size) + kGapWords; }

void Pool::shed_all() {
  const std::lock_guard lock(registry.mutex);
  for (Pool* pool : registry.pools) pool->shed();
}

std::shared_ptr<Word> Pool::take(int log_size, size_t limbs) {
  size_t rounded = 1;
  while (rounded < limbs) rounded *= 2;
  const size_t words = rounded * stride(log_size);
  Block block;
  try {
    block = take_block(words, kFirstSlabLimbs / rounded, kMaxSlabBytes / sizeof(Word) / words);
  } catch (const DeviceFailure&) {
    if (freed_ == Freed::kReplayed) throw;  // Its caller can do without.
    shed_all();
    block = take_block(words, 1, 1);
  }
  mark(block.words, limbs * stride(log_size) - kGapWords + kReadableGapWords, true);
  return {block.words, [pool = shared_from_this(), block](Word*) { pool->give_back(block); }};
}

size_t Pool::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const Slab& slab : slabs_) bytes += slab.bytes();
  return bytes;
}

bool Pool::owns(const Word* limb) const {
  const std::lock_guard lock(mutex_);
  return std::any_of(slabs_.begin(), slabs_.end(), [&](const Slab& slab) {
    return reinterpret_cast<uintptr_t>(limb) - reinterpret_cast<uintptr_t>(slab.memory) <
           slab.bytes();
  });
}

// A class doubles, within those limits.
Pool::Block Pool::take_block(size_t words, size_t least_growth, size_t most_growth) {
  const std::lock_guard lock(mutex_);
  SizeClass& size_class = classes_.try_emplace(words, SizeClass{words, 0, {}}).first->second;
  if (size_class.free.empty()) {
    grow(size_class, std::max({std::min(size_class.blocks, most_growth), least_growth, size_t{1}}));
  }
  const Block block = size_class.free.back();
  size_class.free.pop_back();
  ++block.slab->taken;
  return block;
}

void Pool::give_back(const Block& block) noexcept {
  SizeClass& size_class = *block.slab->size_class;
  if (freed_ == Freed::kWiped) {
    mark(block.words, size_class.words, true);
    wipe(block.words, size_class.words * sizeof(Word));
  }
  mark(block.words, size_class.words, false);
  const std::lock_guard lock(mutex_);
  size_class.free.push_back(block);
  if (--block.slab->taken == 0 && is_shedding_) release(block.slab);
}

void Pool::grow(SizeClass& size_class, size_t blocks) {
  // Room first: neither recording the slab nor returning a block may throw.
  std::list<Slab> added{{&size_class, nullptr, blocks, 0}};
  size_class.free.reserve(size_class.blocks + blocks);
  const auto slab = added.begin();
  slab->memory = static_cast<Word*>(backend_->allocate(slab->bytes()));
  slabs_.splice(slabs_.end(), added);
  size_class.blocks += blocks;
  for (size_t i = blocks; i-- > 0;) {
    size_class.free.push_back({slab->memory + i * size_class.words, slab});
  }
  mark(slab->memory, blocks * size_class.words, false);
  is_shedding_ = false;
}

void Pool::release(std::list<Slab>::iterator slab) noexcept {
  std::vector<Block>& free = slab->size_class->free;
  const auto is_part = [&](const Block& block) { return block.slab == slab; };
  free.erase(std::remove_if(free.begin(), free.end(), is_part), free.end());
  slab->size_class->blocks -= slab->blocks;
  mark(slab->memory, slab->bytes() / sizeof(Word), true);
  backend_->release(slab->memory, slab->bytes());
  slabs_.erase(slab);
}

void Pool::shed() {
  const std::lock_guard lock(mutex_);
  is_shedding_ = true;
  for (auto next = slabs_.begin(); next != slabs_.end();) {
    if (const auto slab = next++; slab->taken == 0) release(slab);
  }
}

// AddressSanitizer would otherwise see one large mapping, and no limbs.
void Pool::mark([[maybe_unused]] const Word* words, [[maybe_unused]] size_t count,
                [[maybe_unused]] bool is_usable) const {
#ifdef __SANITIZE_ADDRESS__
  if (freed_ == Freed::kReplayed || backend_->device() != "cpu") return;
  (is_usable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(words,
                                                                            count * sizeof(Word));
#endif
}

}  // namespace fheaccel
