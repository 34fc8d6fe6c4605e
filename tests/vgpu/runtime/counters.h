// Counts what a launch does. The n-th time that each lane of a warp reaches an instruction is
// taken to be one execution of it by the warp.
#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "runtime/support.h"

namespace vgpu {

struct Event {
  enum Kind : u8 { kInstructions, kGlobal, kShared };
  Kind kind;
  int line;
  u32 size;     // bytes, or instructions
  u64 address;  // or how many of the instructions are integer products
};
using Trace = std::vector<Event>;

// The H100's L2 cache, as sectors evicted least recently used first.
class SectorCache {
 public:
  bool misses(u64 sector);

 private:
  std::list<u64> by_age_;
  std::unordered_map<u64, std::list<u64>::iterator> places_;
};

class Counters {
 public:
  explicit Counters(std::string log) : log_(std::move(log)) {}
  bool enabled() const { return !log_.empty(); }

  void add_warp(const Trace* lanes, u32 count);
  void finish_launch(const std::string& kernel, u64 blocks);  // appends a JSON line to the log

 private:
  struct Request {
    const Event* lanes[32];
  };
  void add(const Request& request);

  struct Totals {
    u64 instructions, products, global_bytes, sectors, missed_sectors, shared_requests, conflicts;
  } totals_ = {};
  std::string log_;
  SectorCache cache_;
};

}  // namespace vgpu
