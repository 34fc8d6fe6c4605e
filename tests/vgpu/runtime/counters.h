// Counts what a launch does. The n-th time that each lane of a warp reaches an instruction is
// taken to be one execution of it by the warp.
#pragma once

#include <vector>

#include "runtime/cache.h"

namespace vgpu {

struct Event {
  enum Kind : u8 { kInstructions, kGlobal, kShared };
  Kind kind;
  int line;
  u32 size;     // bytes, or instructions
  u64 address;  // or how many of the instructions are integer products
};
using Trace = std::vector<Event>;

class Counters {
 public:
  Counters(std::string log, bool started) : log_(std::move(log)), started_(started) {}
  bool enabled() const { return started_ && !log_.empty(); }
  void set_started(bool started) { started_ = started; }

  void add_warp(const Trace* lanes, u32 count);
  void finish_launch(const std::string& kernel, u64 blocks);  // appends a JSON line to the log

 private:
  struct Request {
    const Event* lanes[32];
  };
  void add_divergent(const Trace* lanes, u32 count, size_t first);
  void add(const Request& request);
  void add_global(const Request& request);

  struct Totals {
    u64 instructions, products, global_bytes, used_bytes, sectors, missed_sectors;
    u64 shared_requests, conflicts;
  } totals_ = {};
  std::string log_;
  bool started_;
  SectorCache cache_;
};

}  // namespace vgpu
