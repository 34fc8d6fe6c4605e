#include "runtime/cache.h"

namespace vgpu {

bool SectorCache::misses(u64 sector) {
  constexpr u64 kCapacity = 50'000'000 / kSectorBytes;
  if (!page_ || page_number_ != sector / kPageSectors) {
    page_ = &pages_[page_number_ = sector / kPageSectors];
  }
  const u64 before = std::exchange(page_->times[sector % kPageSectors], now_);
  const bool missed = before < oldest_;
  if (!missed) bits_around(before) &= ~(u64{1} << before % 64);
  is_last_.back() |= u64{1} << now_ % 64;
  page_->latest = now_;
  if (++now_ % 64 == 0) is_last_.push_back(0);
  for (size_ += missed; size_ > kCapacity;) {
    size_ -= is_last_.front() >> oldest_ % 64 & 1;
    if (++oldest_ % 64 == 0) is_last_.pop_front();
  }
  return missed;
}

void SectorCache::forget_evicted_pages() {
  page_ = nullptr;
  for (auto page = pages_.begin(); page != pages_.end();) {
    page = page->second.latest < oldest_ ? pages_.erase(page) : std::next(page);
  }
}

}  // namespace vgpu
