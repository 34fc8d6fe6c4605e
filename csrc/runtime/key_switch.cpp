#include "runtime/key_switch.h"

#include <algorithm>
#include <set>

#include "runtime/basis_change.h"

namespace fheaccel {
namespace {

// Raised digits are large, so only this many operands share a transfer.
constexpr size_t kMergedOperands = 4;

// Raises the digits to `limbs`, and sums their products with the keys.
std::vector<Poly> key_products(const KeySwitch& job, const Spread& spread, const Basis& limbs,
                               const std::function<std::vector<Sum>()>& addends) {
  const RingPtr& ring = job.operands.at(0).ring();
  const size_t step = spread.team.size() > 1 ? kMergedOperands : 1;
  std::vector<Sum> sums;
  std::vector<Poly> halves;
  const Meanwhile start = [&] {
    sums = addends();
    halves.assign(sums.size(), Poly(ring, ring->log_n()));
  };
  for (size_t first = 0; first < job.operands.size(); first += step) {
    const size_t last = std::min(first + step, job.operands.size());
    const std::vector<Poly> operands(job.operands.begin() + first, job.operands.begin() + last);
    const Meanwhile meanwhile = first == 0 ? start : nullptr;
    const std::vector<Poly> raised =
        job.base_bits ? split_limbs(operands, job.digits, job.base_bits, limbs, spread, meanwhile)
                      : mod_up(operands, job.digits, limbs, spread, meanwhile);
    std::set<size_t> grown;
    for (size_t x = first; x < last; ++x) {
      const Poly* digits = raised.data() + (x - first) * job.digits.size();
      for (const auto& [key, galois, result] : job.uses.at(x)) {
        for (int half : {0, 1}) {
          grown.insert(2 * result + half);
          for (size_t d = 0; d < job.digits.size(); ++d) {
            sums.at(2 * result + half).push_back({digits[d], key.at(d)[half], {}, galois});
          }
        }
      }
    }
    std::vector<Sum> due;
    for (size_t i : grown) due.push_back(std::move(sums.at(i)));
    const std::vector<Poly> totals = sum_products(ring, limbs, due);
    auto total = totals.begin();
    for (size_t i : grown) sums[i] = {{halves[i] = *total++, {}, {}}};
  }
  return halves;
}

std::vector<Poly> mod_down(const KeySwitch& job, const Spread& spread, std::vector<Poly> halves) {
  if (!job.target || (job.special.empty() && *job.target == job.basis)) return halves;
  return mod_switch(halves, joined(job.basis, job.special), *job.target, spread);
}

// The addends over all the limbs, but zero on those of other members: summed, each counts once.
std::vector<Sum> own_addends(const Team& team, const KeySwitch& job) {
  const Basis extended = joined(job.basis, job.special), own = team.share(extended);
  std::vector<Sum> sums;
  for (Poly& addend : sum_products(job.operands.at(0).ring(), own, job.addends())) {
    for (int prime : without(extended, own)) addend.add_vanishing_limb(prime);
    sums.push_back({{addend, {}, {}}});
  }
  return sums;
}

}  // namespace

// Every limb has one owner, and the sources of each base conversion go to everyone: the operand
// for ModUp, and the special limbs of both halves for ModDown.
std::vector<Poly> broadcast(const Team& team, const KeySwitch& job) {
  const Spread spread{team, Route::kBroadcast, {}};
  const Basis limbs = team.share(joined(job.basis, job.special));
  return mod_down(job, spread, key_products(job, spread, limbs, job.addends));
}

// REED 5.3: the same limbs, but each member talks only to its two neighbours, and converts what it
// has while the rest comes round.
std::vector<Poly> ring(const Team& team, const KeySwitch& job) {
  const Spread spread{team, Route::kRing, {}};
  const Basis limbs = team.share(joined(job.basis, job.special));
  return mod_down(job, spread, key_products(job, spread, limbs, job.addends));
}

// Cinnamon, Figure 8b: every member makes all the special limbs, so only the operand travels.
std::vector<Poly> input_broadcast(const Team& team, const KeySwitch& job) {
  const Spread spread{team, Route::kBroadcast, job.special};
  const Basis limbs = joined(team.share(job.basis), job.special);
  return mod_down(job, spread, key_products(job, spread, limbs, job.addends));
}

// Cinnamon, Figure 8c: a member's limbs are its digits, so only the results travel. One special
// prime is divided out after the sum, or the roundings of n members would cost log2(n) / 2 bits.
std::vector<Poly> output_aggregation(const Team& team, const KeySwitch& job) {
  const Basis extended = joined(job.basis, job.special), guard{job.special.at(0)};
  const Basis guarded = joined(job.basis, guard);
  auto halves = key_products(job, {}, extended, [&] { return own_addends(team, job); });
  if (guarded != extended) halves = mod_switch(halves, extended, guarded);
  halves = team.aggregate(halves, job.basis, guard);
  return mod_switch(halves, guarded, job.target.value(), {team, Route::kBroadcast, guard});
}

}  // namespace fheaccel
