// When one pipeline is free. An instruction may fill a gap that earlier ones have left.
#pragma once

#include <algorithm>
#include <vector>

#include "accel/machine.h"

namespace fheaccel::accel {

class Timeline {
 public:
  // The first start, from `earliest` on, of so many free cycles.
  Cycle find(Cycle earliest, Cycle cycles) const {
    for (auto gap = ending_from(earliest + cycles); gap != gaps_.end(); ++gap) {
      if (gap->end - gap->start >= cycles) return std::max(gap->start, earliest);
    }
    return std::max(end_, earliest);
  }

  // At a start that `find` gave. Gaps under `shortest` cycles are of no more use.
  void take(Cycle start, Cycle cycles, Cycle shortest) {
    auto place = ending_from(start + cycles);
    const auto leave = [&](Cycle from, Cycle to) {
      if (to - from >= shortest) place = gaps_.insert(place, {from, to}) + 1;
    };
    if (start >= end_) {
      leave(end_, start);
      end_ = start + cycles;
    } else {
      const Gap gap = *place;
      place = gaps_.erase(place);
      leave(gap.start, start);
      leave(start + cycles, gap.end);
    }
    if (gaps_.size() > kMostGaps) gaps_.erase(gaps_.begin(), gaps_.begin() + kMostGaps / 2);
  }

  Cycle end() const { return end_; }

 private:
  struct Gap {
    Cycle start, end;
  };
  static constexpr size_t kMostGaps = 512;

  std::vector<Gap>::const_iterator ending_from(Cycle time) const {
    const auto ends_before = [&](const Gap& gap) { return gap.end < time; };
    return std::partition_point(gaps_.begin(), gaps_.end(), ends_before);
  }

  std::vector<Gap> gaps_;
  Cycle end_ = 0;
};

}  // namespace fheaccel::accel
