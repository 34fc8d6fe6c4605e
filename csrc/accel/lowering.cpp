// A kernel takes all the limbs through one step, and a chip does best to take one limb through all
// the steps that it can. So the work of each prime waits in a queue until an inverse NTT or another
// chip needs it, and a raised digit is made only when it is about to be read.
#include "accel/lowering.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "runtime/interrupt.h"

namespace fheaccel::accel {
namespace {

constexpr LimbId kUnmade = -2;
// The sums that grow side by side may take one in so many of the registers.
constexpr int kRegistersPerSum = 4;

class Lowering {
 public:
  Lowering(const Tape& tape, int chip, const Machine& machine, Code& code)
      : tape_(tape),
        chip_(chip),
        machine_(machine),
        code_(code),
        names_(tape.limbs.size(), kUnmade),
        makers_(tape.limbs.size()),
        queues_(tape.primes.size()) {}

  ChipCode run() {
    for (entry_ = 0; entry_ < tape_.entries.size(); ++entry_) {
      std::visit([&](const auto& entry) { take(entry); }, tape_.entries[entry_]);
    }
    for (size_t prime = 0; prime < queues_.size(); ++prime) drain(prime, entry_);
    for (size_t limb = 0; limb < names_.size(); ++limb) {
      if (makers_[limb]) need(limb);
    }
    for (LimbId result : tape_.results) {
      const LimbId limb = need(result);
      code_.limbs[limb].is_result = true;
    }
    code_.names.push_back(std::move(names_));
    return std::move(lowered_);
  }

 private:
  // The sums of an entry, or one target of a conversion.
  struct Task {
    size_t entry, target;
    bool is_queued;
  };

  void take(const Tape::Transform& transform) {
    const int prime = prime_of(transform.out);
    before_this_change_ = latest_mod_down_;
    const LimbId in = need(transform.in);
    names_[transform.out] = transform.inverse
                                ? emit(Opcode::kInverseNtt, prime, in, kNoLimb, transform.factor)
                                : scaled(emit(Opcode::kNtt, prime, in), prime, transform.factor);
  }

  void take(const Tape::Conversion& conversion) {
    const auto& targets = conversion.targets;
    const auto has_addend = [](const auto& target) { return target.addend != kNoLimb; };
    const bool is_mod_down = std::any_of(targets.begin(), targets.end(), has_addend);
    if (is_mod_down) {
      // What nothing has asked for since the ModDown before would only keep its sources alive.
      for (size_t prime = 0; prime < queues_.size(); ++prime) drain(prime, before_this_change_);
      latest_mod_down_ = entry_;
    }
    for (size_t t = 0; t < targets.size(); ++t) {
      const Task task{entry_, t, is_mod_down};
      makers_[targets[t].out] = task;
      if (is_mod_down) queues_[prime_of(targets[t].out)].push_back(task);
    }
  }

  void take(const Tape::Sums& sums) {
    queues_[sums.prime].push_back({entry_, 0, true});
    for (const auto& sum : sums.sums) makers_[sum.out] = queues_[sums.prime].back();
  }

  void take(Tape::Exchange exchange) {
    for (auto& message : exchange.sends) {
      for (LimbId& limb : message.limbs) limb = need(limb);
    }
    // An aggregation brings the sum of all the peers' limbs, in the place of the first peer's.
    bool is_summed = false;
    for (auto& message : exchange.receives) {
      for (LimbId& limb : message.limbs) {
        const LimbId name = is_summed ? kNoLimb : code_.add_limb(chip_, -1, machine_.log_n);
        limb = names_[limb] = name;
      }
      is_summed = exchange.kind == Collective::kAggregate;
    }
    lowered_.exchanges.push_back(std::move(exchange));
  }

  LimbId need(LimbId limb) {
    if (limb == kNoLimb) return kNoLimb;
    if (names_[limb] != kUnmade) return names_[limb];
    if (const std::optional<Task> task = makers_[limb]; !task) {
      const auto& [role, log_size, prime] = tape_.limbs[limb];
      names_[limb] = code_.add_limb(chip_, prime, log_size, role);
      code_.limbs.back().is_given = true;
    } else if (task->is_queued) {
      drain(prime_of(limb), task->entry);
    } else {
      perform(*task);
    }
    return names_[limb];
  }

  void drain(int prime, size_t last_entry) {
    for (auto& queue = queues_[prime]; !queue.empty() && queue.front().entry <= last_entry;) {
      const Task task = queue.front();
      queue.pop_front();
      perform(task);
    }
  }

  void perform(const Task& task) {
    if (const auto* sums = std::get_if<Tape::Sums>(&tape_.entries[task.entry])) {
      add_up(*sums);
    } else {
      finish_target(std::get<Tape::Conversion>(tape_.entries[task.entry]), task);
    }
  }

  // Several sums advance together, term by term, since they tend to share an operand at each.
  void add_up(const Tape::Sums& entry) {
    const auto& [prime, sums] = entry;
    const size_t width = 2 * std::max(machine_.registers / kRegistersPerSum / 2, 1);
    std::map<std::pair<LimbId, Word>, LimbId> permuted;
    for (size_t first = 0; first < sums.size(); first += width) {
      const size_t count = std::min(width, sums.size() - first);
      std::vector<LimbId> totals(count, kNoLimb);
      size_t longest = 0;
      for (size_t s = 0; s < count; ++s) longest = std::max(longest, sums[first + s].terms.size());
      for (size_t left = longest; left > 0; --left) {
        for (size_t s = 0; s < count; ++s) {
          const auto& terms = sums[first + s].terms;
          if (left > terms.size()) continue;
          totals[s] = add_term(totals[s], terms[terms.size() - left], prime, permuted);
        }
      }
      for (size_t s = 0; s < count; ++s) {
        const auto& sum = sums[first + s];
        names_[sum.out] = totals[s] == kNoLimb ? emit(Opcode::kAdd, prime, kNoLimb)
                                               : scaled(totals[s], prime, sum.factor);
      }
    }
  }

  LimbId add_term(LimbId total, const Tape::Sums::Term& term, int prime,
                  std::map<std::pair<LimbId, Word>, LimbId>& permuted) {
    if (term.x == kNoLimb) return emit(Opcode::kAdd, prime, total, need(term.y), term.constant);
    LimbId x = need(term.x);
    if (x == kNoLimb) return total;
    if (term.galois != 1) {
      const auto [found, is_new] = permuted.try_emplace({term.x, term.galois});
      if (is_new) found->second = emit(Opcode::kAutomorphism, prime, x, kNoLimb, term.galois);
      x = found->second;
    }
    return add_product(total, x, factor(term.y, prime), term.constant, prime);
  }

  LimbId factor(LimbId limb, int prime) {
    const LimbId y = need(limb);
    if (y == kNoLimb || code_.limbs[y].role != Role::kSeededKey || !machine_.has(kGenerateUnit)) {
      return y;
    }
    const LimbId generated = emit(Opcode::kGenerate, prime, kNoLimb);
    lowered_.operations.back().seeded = y;
    return generated;
  }

  LimbId add_product(LimbId total, LimbId x, LimbId y, Word constant, int prime) {
    if (y != kNoLimb || constant != 1) {
      if (total != kNoLimb && machine_.accumulates) {
        return emit(Opcode::kAccumulate, prime, x, y, constant, total);
      }
      x = emit(Opcode::kMultiply, prime, x, y, constant);
    }
    return total == kNoLimb ? x : emit(Opcode::kAdd, prime, total, x);
  }

  LimbId scaled(LimbId x, int prime, Word factor) {
    return add_product(kNoLimb, x, kNoLimb, factor, prime);
  }

  void finish_target(const Tape::Conversion& conversion, const Task& task) {
    const auto& [out, addend, addend_factor, factors] = conversion.targets[task.target];
    const int prime = prime_of(out);
    if (factors.size() == 1 && addend != kNoLimb &&
        factors[0] + addend_factor == tape_.primes[prime]) {
      const LimbId remainder = emit(Opcode::kNtt, prime, need(conversion.sources[0]));
      const LimbId difference = emit(Opcode::kSubtract, prime, need(addend), remainder);
      names_[out] = scaled(difference, prime, addend_factor);
      return;
    }
    const LimbId raised = factors.size() > 1 && machine_.has(kConvertUnit)
                              ? in_converter(conversion, task.entry)[task.target]
                              : by_multipliers(conversion.sources, factors, prime);
    names_[out] = addend == kNoLimb
                      ? raised
                      : add_product(raised, need(addend), kNoLimb, addend_factor, prime);
  }

  LimbId by_multipliers(const std::vector<LimbId>& sources, const std::vector<Word>& factors,
                        int prime) {
    LimbId total = kNoLimb;
    for (size_t s = 0; s < sources.size(); ++s) {
      total = add_product(total, need(sources[s]), kNoLimb, factors[s], prime);
    }
    return emit(Opcode::kNtt, prime, total);
  }

  // Cinnamon 4.7. The inputs fill a buffer, so all the targets are made before another conversion.
  const std::vector<LimbId>& in_converter(const Tape::Conversion& conversion, size_t entry) {
    const auto& [sources, targets] = conversion;
    const auto [found, is_new] = converted_.try_emplace(entry, targets.size(), kNoLimb);
    std::vector<LimbId>& totals = found->second;
    for (size_t first = 0, last; is_new && first < sources.size(); first = last) {
      last = std::min(first + machine_.converter_inputs, sources.size());
      const int buffer =
          passes_++ % (machine_.converter_buffers * machine_.units[kConvertUnit].count);
      for (size_t s = first; s < last; ++s) {
        const std::array<LimbId, 3> in{need(sources[s]), kNoLimb, kNoLimb};
        lowered_.operations.push_back(
            {Opcode::kBuffer, chip_, -1, in, Word(s - first), kNoLimb, buffer});
      }
      for (size_t t = 0; t < targets.size(); ++t) {
        const int prime = prime_of(targets[t].out);
        const LimbId part = emit(Opcode::kConvert, prime, kNoLimb, kNoLimb, code_.factors.size());
        lowered_.operations.back().buffer = buffer;
        const auto factors = targets[t].factors.begin();
        code_.factors.emplace_back(factors + first, factors + last);
        totals[t] = add_product(totals[t], part, kNoLimb, 1, prime);
        if (last == sources.size()) totals[t] = emit(Opcode::kNtt, prime, totals[t]);
      }
    }
    return totals;
  }

  LimbId emit(Opcode opcode, int prime, LimbId a, LimbId b = kNoLimb, Word constant = 0,
              LimbId c = kNoLimb) {
    check_interrupt(lowered_.operations.size());
    const LimbId out = code_.add_limb(chip_, prime, machine_.log_n);
    lowered_.operations.push_back({opcode, chip_, prime, {a, b, c}, constant, out});
    return out;
  }

  int prime_of(LimbId limb) const { return tape_.limbs[limb].prime; }

  const Tape& tape_;
  const int chip_;
  const Machine& machine_;
  Code& code_;
  ChipCode lowered_;

  size_t entry_ = 0, latest_mod_down_ = 0, before_this_change_ = 0, passes_ = 0;
  std::vector<LimbId> names_;
  std::vector<std::optional<Task>> makers_;
  std::vector<std::deque<Task>> queues_;
  std::map<size_t, std::vector<LimbId>> converted_;
};

}  // namespace

ChipCode lower(const Tape& tape, int chip, const Machine& machine, Code& code) {
  return Lowering(tape, chip, machine, code).run();
}

}  // namespace fheaccel::accel
