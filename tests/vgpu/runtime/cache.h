// The H100's L2 cache, as 32-byte sectors of which the least recently used is evicted first.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "runtime/support.h"

namespace vgpu {

constexpr u64 kSectorBytes = 32;

// Each access has a time. A sector is in the cache if its last one is no earlier than `oldest_`,
// so evicting only moves that past one more access that is still some sector's last.
class SectorCache {
 public:
  bool misses(u64 sector);
  void forget_evicted_pages();

 private:
  static constexpr u64 kPageSectors = 1024;
  struct Page {
    std::array<u64, kPageSectors> times;  // 0 for never
    u64 latest;
  };
  u64& bits_around(u64 time) { return is_last_[time / 64 - oldest_ / 64]; }

  std::unordered_map<u64, Page> pages_;
  Page* page_ = nullptr;  // That of the last access.
  u64 page_number_ = 0;
  std::deque<u64> is_last_{0};  // A bit for each time from oldest_ to now_.
  u64 oldest_ = 1, now_ = 1, size_ = 0;
};

}  // namespace vgpu
