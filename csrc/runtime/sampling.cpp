#include "runtime/sampling.h"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>

#include "kernels/wipe.h"
#include "runtime/basis_change.h"
#include "runtime/replay.h"

namespace fheaccel {
namespace {

// A limb of small coefficients, in two's complement of kWordBits bits.
using Small = std::shared_ptr<Word>;

Small draw(const Ring& ring, const Seed& seed, const std::vector<uint64_t>& thresholds) {
  if (thresholds.size() > kMaxThresholds) throw std::invalid_argument("too many thresholds");
  const Small limb = ring.pool().take(ring.log_n());
  ring.kernels()->run(SmallCall{&seed, thresholds, limb.get()});
  return limb;
}

Poly reduce(const RingPtr& ring, const Basis& basis, const Small& limb) {
  const Poly out(ring, ring->log_n(), basis);
  ring->kernels()->run(ConvertCall{ring->log_n(), {from_digits({limb.get()}, out)}});
  return out;
}

// Knuth's selection sampling: each place is taken with the chance that the rest need.
__attribute__((noinline)) void select(const Seed& seed, Word weight, Word count, int8_t* out) {
  const auto multiply_high = [](Word a, Word b) { return Word(uint64_t{a} * b >> 32); };
  for (Word i = 0; i < count; ++i) {
    Word random[16];
    chacha20_block(seed, i, {{0, 0, 2}}, random);
    const Word is_taken = (uniform_residue(random, count - i, multiply_high) - weight) >> 31;
    weight -= is_taken;
    out[i] = static_cast<int8_t>(-is_taken & ((random[4] & 2) - 1));
  }
}

}  // namespace

Poly sample_uniform(const RingPtr& ring, const Basis& basis, const Seed& seed, Word stream,
                    Lifetime lifetime) {
  std::optional<Replay::Constants> at_once;
  if (lifetime == Lifetime::kConstant) at_once.emplace();
  Poly out(ring, ring->log_n());
  std::vector<UniformLimb> limbs;
  for (int prime : basis) limbs.push_back({out.add_limb(prime), prime, stream});
  ring->kernels()->run(UniformCall{seed, std::move(limbs)});
  return out;
}

void overwrite_uniform(const Poly& place, const Seed& seed, Word stream) {
  place.require(place.ring(), place.ring()->log_n());
  std::vector<UniformLimb> limbs;
  for (int prime : place.basis()) limbs.push_back({place.limb(prime), prime, stream});
  place.ring()->kernels()->run(UniformCall{seed, std::move(limbs)});
}

Poly sample_small(const RingPtr& ring, const Basis& basis, const Seed& seed,
                  const std::vector<uint64_t>& thresholds) {
  const Replay::Constants at_once;
  return reduce(ring, basis, draw(*ring, seed, thresholds));
}

void sample_small(const RingPtr& ring, const Seed& seed, const std::vector<uint64_t>& thresholds,
                  int8_t* coefficients) {
  const Small limb = draw(*ring, seed, thresholds);
  WipedVector<Word> words(size_t{1} << ring->log_n());
  ring->kernels()->download(words.data(), limb.get(), words.size());
  std::copy(words.begin(), words.end(), coefficients);
}

void sample_sparse(const Seed& seed, Word weight, Word count, int8_t* coefficients) {
  if (weight > count || count > kWordMask) throw std::invalid_argument("too many coefficients");
  select(seed, weight, count, coefficients);
  wipe_stack();
}

Poly from_small(const RingPtr& ring, const Basis& basis, const int8_t* coefficients) {
  WipedVector<Word> words(size_t{1} << ring->log_n());
  for (size_t i = 0; i < words.size(); ++i) words[i] = coefficients[i] & kWordMask;
  const Small limb = ring->pool().take(ring->log_n());
  ring->kernels()->upload(limb.get(), words.data(), words.size());
  return reduce(ring, basis, limb);
}

FreshSeed::FreshSeed() {
  if (getentropy(key, sizeof key) != 0) {
    throw DeviceFailure("the system gives no randomness; allow this process to call getrandom");
  }
}

FreshSeed::~FreshSeed() { wipe(key, sizeof key); }

}  // namespace fheaccel
