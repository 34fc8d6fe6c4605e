#include "runtime/counters.h"

#include <algorithm>

namespace vgpu {
namespace {

constexpr u64 kSectorBytes = 32;

// The distinct `unit`-byte pieces that some lanes touch; returns how many there are.
int distinct_units(const Event* const* lanes, int count, u64 unit, u64 (&units)[128]) {
  u64* end = units;
  for (int i = 0; i < count; ++i) {
    if (!lanes[i] || !lanes[i]->size) continue;
    const u64 last = (lanes[i]->address + lanes[i]->size - 1) / unit;
    for (u64 piece = lanes[i]->address / unit; piece <= last; ++piece) *end++ = piece;
  }
  std::sort(units, end);
  return std::unique(units, end) - units;
}

// A request is served 128 bytes at a time; within one part, a bank serves one word a cycle.
u64 bank_conflicts(const Event* const* lanes, u32 size) {
  const int part = 128 / std::max(size, 4u);
  u64 conflicts = 0, words[128];
  for (int first = 0; first < 32; first += part) {
    int per_bank[32] = {}, cycles = 1;
    const int count = distinct_units(lanes + first, part, 4, words);
    for (int i = 0; i < count; ++i) cycles = std::max(cycles, ++per_bank[words[i] % 32]);
    conflicts += cycles - 1;
  }
  return conflicts;
}

}  // namespace

bool SectorCache::misses(u64 sector) {
  constexpr u64 kCapacity = 50'000'000 / kSectorBytes;
  const auto [place, missed] = places_.try_emplace(sector);
  if (missed) {
    place->second = by_age_.insert(by_age_.end(), sector);
  } else {
    by_age_.splice(by_age_.end(), by_age_, place->second);
  }
  if (by_age_.size() > kCapacity) {
    places_.erase(by_age_.front());
    by_age_.pop_front();
  }
  return missed;
}

void Counters::add_warp(const Trace* lanes, u32 count) {
  struct Site {
    u32 visits[32];
    std::vector<size_t> requests;
  };
  std::unordered_map<int, Site> sites;
  std::vector<Request> requests;
  for (u32 lane = 0; lane < count; ++lane) {
    for (const Event& event : lanes[lane]) {
      Site& site = sites[event.line * 4 + event.kind];
      const u32 visit = site.visits[lane]++;
      if (visit == site.requests.size()) {
        site.requests.push_back(requests.size());
        requests.emplace_back();
      }
      requests[site.requests[visit]].lanes[lane] = &event;
    }
  }
  for (const Request& request : requests) add(request);
}

void Counters::add(const Request& request) {
  const Event& any = **std::find_if(request.lanes, request.lanes + 32, [](auto e) { return e; });
  if (any.kind == Event::kInstructions) {
    totals_.instructions += any.size;
    totals_.products += any.address;
  } else if (any.kind == Event::kShared) {
    ++totals_.shared_requests;
    totals_.conflicts += bank_conflicts(request.lanes, any.size);
  } else {
    for (const Event* event : request.lanes) totals_.global_bytes += event ? event->size : 0;
    u64 sectors[128];
    const int count = distinct_units(request.lanes, 32, kSectorBytes, sectors);
    totals_.sectors += count;
    for (int i = 0; i < count; ++i) totals_.missed_sectors += cache_.misses(sectors[i]);
  }
}

void Counters::finish_launch(const std::string& kernel, u64 blocks) {
  const Totals t = std::exchange(totals_, {});
  const double memory_us = t.missed_sectors * kSectorBytes / 3.35e6;
  const double issue_us = (t.instructions + t.products) / (4 * 1750.0 * std::min<u64>(blocks, 132));
  FILE* log = std::fopen(log_.c_str(), "a");
  require(log, cudaErrorOperatingSystem, "cannot write the counters");
  std::fprintf(log,
               "{\"kernel\": \"%s\", \"instructions\": %lu, \"global_bytes\": %lu, "
               "\"sectors\": %lu, \"shared_requests\": %lu, \"bank_conflicts\": %lu, "
               "\"h100_estimate_us\": %.3f}\n",
               kernel.c_str(), t.instructions, t.global_bytes, t.sectors, t.shared_requests,
               t.conflicts, 2 + std::max(memory_us, issue_us));
  std::fclose(log);
}

}  // namespace vgpu
