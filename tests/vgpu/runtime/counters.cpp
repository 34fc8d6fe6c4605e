#include "runtime/counters.h"

#include <algorithm>
#include <unordered_map>

namespace vgpu {
namespace {

// A request is served 128 bytes at a time; within one part, a bank serves one word a cycle.
u64 bank_conflicts(const Event* const* lanes, u32 size) {
  const int part = 128 / std::max(size, 4u);
  u64 conflicts = 0;
  for (int first = 0; first < 32; first += part) {
    u32 words[32][32];
    u8 counts[32] = {}, cycles = 1;
    for (int i = first; i < first + part; ++i) {
      if (!lanes[i]) continue;
      for (u32 word = lanes[i]->address / 4; 4 * word < lanes[i]->address + size; ++word) {
        u32 *bank = words[word % 32], *end = bank + counts[word % 32];
        if (std::find(bank, end, word) != end) continue;
        *end = word;
        cycles = std::max(cycles, ++counts[word % 32]);
      }
    }
    conflicts += cycles - 1;
  }
  return conflicts;
}

int site_of(const Event& event) { return event.line * 4 + event.kind; }

}  // namespace

// Until its lanes part, a warp's n-th request is the n-th event of each.
void Counters::add_warp(const Trace* lanes, u32 count) {
  Request request = {};
  for (size_t n = 0;; ++n) {
    for (u32 lane = 0; lane < count; ++lane) {
      if (n == lanes[lane].size() || site_of(lanes[lane][n]) != site_of(lanes[0][n])) {
        return add_divergent(lanes, count, n);
      }
      request.lanes[lane] = &lanes[lane][n];
    }
    add(request);
  }
}

void Counters::add_divergent(const Trace* lanes, u32 count, size_t first) {
  struct Site {
    u32 visits[32];
    std::vector<size_t> requests;
  };
  std::unordered_map<int, Site> sites;
  std::vector<Request> requests;
  for (u32 lane = 0; lane < count; ++lane) {
    for (size_t n = first; n < lanes[lane].size(); ++n) {
      const Event& event = lanes[lane][n];
      Site& site = sites[site_of(event)];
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
    add_global(request);
  }
}

// An access is aligned and has at most 16 bytes, so it lies in one sector.
void Counters::add_global(const Request& request) {
  u64 sectors[32];
  u32 used[32];  // a bit for each byte
  int count = 0;
  for (const Event* event : request.lanes) {
    if (!event || !event->size) continue;
    totals_.global_bytes += event->size;
    const u64 sector = event->address / kSectorBytes;
    int i = count - 1;
    while (i >= 0 && sectors[i] != sector) --i;
    if (i < 0) sectors[i = count++] = sector, used[i] = 0;
    used[i] |= ((1u << event->size) - 1) << event->address % kSectorBytes;
  }
  totals_.sectors += count;
  for (int i = 0; i < count; ++i) {
    totals_.used_bytes += __builtin_popcount(used[i]);
    totals_.missed_sectors += cache_.misses(sectors[i]);
  }
}

void Counters::finish_launch(const std::string& kernel, u64 blocks) {
  const Totals t = std::exchange(totals_, {});
  const double memory_us = t.missed_sectors * kSectorBytes / 3.35e6;
  const double issue_us = (t.instructions + t.products) / (4 * 1750.0 * std::min<u64>(blocks, 132));
  FILE* log = std::fopen(log_.c_str(), "a");
  require(log, cudaErrorOperatingSystem, "cannot write the counters");
  std::fprintf(log,
               "{\"kernel\": \"%s\", \"instructions\": %lu, \"products\": %lu, "
               "\"global_bytes\": %lu, \"used_bytes\": %lu, \"sectors\": %lu, "
               "\"missed_sectors\": %lu, \"shared_requests\": %lu, \"bank_conflicts\": %lu, "
               "\"h100_estimate_us\": %.3f}\n",
               kernel.c_str(), t.instructions, t.products, t.global_bytes, t.used_bytes, t.sectors,
               t.missed_sectors, t.shared_requests, t.conflicts, 2 + std::max(memory_us, issue_us));
  std::fclose(log);
  cache_.forget_evicted_pages();
}

}  // namespace vgpu
