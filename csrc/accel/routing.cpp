// The chips take turns, an operation each. A limb travels when a chip first needs it, so that it
// waits in no register meanwhile; like a load, it is then timed as early as it can be. A broadcast
// crosses each link once, and an aggregation adds on its way (Cinnamon 4.5).
#include "accel/routing.h"

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_map>

#include "accel/lowering.h"
#include "runtime/interrupt.h"

namespace fheaccel::accel {
namespace {

// The sum of the sources goes to each target. Only one of the two lists has several limbs.
struct Delivery {
  std::vector<LimbId> sources, targets;
};

class Router {
 public:
  Router(const Machine& machine, Code& code) : machine_(machine), code_(code) {}

  void run(const std::vector<ChipCode>& chips) {
    match(chips);
    for (const Code::Limb& limb : code_.limbs) is_made_.push_back(limb.is_given);
    std::vector<size_t> done(chips.size());
    for (bool moving = true; moving;) {
      moving = false;
      for (size_t chip = 0; chip < chips.size(); ++chip) {
        if (done[chip] == chips[chip].operations.size()) continue;
        const Operation& operation = chips[chip].operations[done[chip]];
        if (!obtain_all(operation.in)) continue;
        append(operation);
        ++done[chip];
        moving = true;
      }
    }
    bool is_whole = true;
    for (size_t c = 0; c < chips.size(); ++c) is_whole &= done[c] == chips[c].operations.size();
    for (const Delivery& delivery : deliveries_) is_whole &= obtain_all(delivery.targets);
    if (!is_whole) throw std::invalid_argument("the ranks wait for each other");
  }

 private:
  // Between two ranks, messages arrive in the order in which they were sent.
  void match(const std::vector<ChipCode>& chips) {
    struct Sent {
      size_t exchange;
      const std::vector<LimbId>* limbs;
    };
    std::map<std::pair<int, int>, std::deque<Sent>> under_way;
    size_t exchanges = 0;
    for (size_t chip = 0; chip < chips.size(); ++chip) {
      for (const Tape::Exchange& exchange : chips[chip].exchanges) {
        for (const auto& [peer, limbs] : exchange.sends) {
          under_way[{chip, peer}].push_back({exchanges, &limbs});
        }
        ++exchanges;
      }
    }
    std::map<std::pair<size_t, size_t>, size_t> broadcasts;
    for (size_t chip = 0; chip < chips.size(); ++chip) {
      for (const Tape::Exchange& exchange : chips[chip].exchanges) {
        for (const auto& [peer, limbs] : exchange.receives) {
          std::deque<Sent>& queue = under_way[{peer, chip}];
          if (queue.empty() || queue.front().limbs->size() != limbs.size()) {
            throw std::invalid_argument("the ranks' messages do not match");
          }
          const Sent sent = queue.front();
          queue.pop_front();
          for (size_t i = 0; i < limbs.size(); ++i) {
            const LimbId source = (*sent.limbs)[i];
            if (limbs[i] == kNoLimb) {
              deliveries_[delivery_of_[exchange.receives[0].limbs[i]]].sources.push_back(source);
              continue;
            }
            size_t index = deliveries_.size();
            if (exchange.kind == Collective::kBroadcast) {
              index = broadcasts.try_emplace({sent.exchange, i}, index).first->second;
            }
            if (index == deliveries_.size()) deliveries_.push_back({{source}, {}});
            deliveries_[index].targets.push_back(limbs[i]);
            delivery_of_[limbs[i]] = index;
          }
        }
      }
    }
  }

  template <class Limbs>
  bool obtain_all(const Limbs& limbs) {
    return std::all_of(limbs.begin(), limbs.end(), [&](LimbId limb) { return obtain(limb); });
  }

  // False while another chip has yet to make it.
  bool obtain(LimbId limb) {
    if (limb == kNoLimb || is_made_[limb]) return true;
    const auto found = delivery_of_.find(limb);
    if (found == delivery_of_.end()) return false;
    const Delivery& delivery = deliveries_[found->second];
    if (!obtain_all(delivery.sources)) return false;
    if (delivery.sources.size() > 1) {
      gather(delivery.sources, limb);
    } else {
      spread(delivery.sources[0], delivery.targets);
    }
    return true;
  }

  void spread(LimbId source, const std::vector<LimbId>& targets) {
    std::vector<LimbId> copies(code_.chips + 1, kNoLimb);
    for (LimbId target : targets) copies[chip_of(target)] = target;
    for (LimbId target : targets) {
      for (LimbId limb = source; limb != target;) {
        const int next = next_hop(chip_of(limb), chip_of(target));
        if (copies[next] == kNoLimb) copies[next] = new_limb(next);
        if (!is_made_[copies[next]]) emit(Opcode::kSend, limb, kNoLimb, copies[next]);
        limb = copies[next];
      }
    }
  }

  void gather(const std::vector<LimbId>& sources, LimbId target) {
    const int destination = chip_of(target);
    std::vector<std::vector<LimbId>> waiting(code_.chips + 1);
    std::vector<std::pair<int, int>> farthest_first;
    for (LimbId source : sources) waiting[chip_of(source)].push_back(source);
    for (int chip = 0; chip < code_.chips + machine_.has_switch; ++chip) {
      int hops = 0;
      for (int at = chip; at != destination; at = next_hop(at, destination)) ++hops;
      farthest_first.emplace_back(-hops, chip);
    }
    std::sort(farthest_first.begin(), farthest_first.end());
    for (const auto& [_, chip] : farthest_first) {
      const std::vector<LimbId>& limbs = waiting[chip];
      if (limbs.empty()) continue;
      LimbId total = limbs[0];
      for (size_t i = 1; i < limbs.size(); ++i) {
        total = emit(Opcode::kAdd, total, limbs[i], new_limb(chip));
      }
      if (chip != destination) {
        const int next = next_hop(chip, destination);
        waiting[next].push_back(emit(Opcode::kSend, total, kNoLimb, new_limb(next)));
      }
    }
    // The last operation made the whole sum.
    code_.limbs[target].prime = code_.operations.back().prime;
    code_.operations.back().out = target;
    is_made_[target] = true;
  }

  int next_hop(int from, int to) const {
    const int chips = code_.chips;
    if (machine_.has_switch) return from == chips ? to : chips;
    if (!machine_.is_closed_ring) return to > from ? from + 1 : from - 1;
    const bool upwards = 2 * ((to - from + chips) % chips) < chips;
    return (from + (upwards ? 1 : chips - 1)) % chips;
  }

  LimbId emit(Opcode opcode, LimbId a, LimbId b, LimbId out) {
    const int prime = code_.limbs[out].prime = code_.limbs[a].prime;
    append({opcode, chip_of(a), prime, {a, b, kNoLimb}, 0, out});
    return out;
  }

  void append(const Operation& operation) {
    check_interrupt(code_.operations.size());
    code_.operations.push_back(operation);
    if (operation.out != kNoLimb) is_made_[operation.out] = true;
  }

  LimbId new_limb(int chip) {
    is_made_.push_back(false);
    return code_.add_limb(chip, -1, machine_.log_n);
  }

  int chip_of(LimbId limb) const { return code_.limbs[limb].chip; }

  const Machine& machine_;
  Code& code_;
  std::vector<Delivery> deliveries_;
  std::unordered_map<LimbId, size_t> delivery_of_;
  std::vector<bool> is_made_;
};

}  // namespace

Code make_code(const std::vector<const Tape*>& tapes, const Machine& machine) {
  Code code;
  code.chips = tapes.size();
  code.primes = tapes.at(0)->primes;
  std::vector<ChipCode> chips;
  for (const Tape* tape : tapes) chips.push_back(lower(*tape, chips.size(), machine, code));
  Router(machine, code).run(chips);
  return code;
}

}  // namespace fheaccel::accel
