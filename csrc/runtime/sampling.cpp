#include "runtime/sampling.h"

#include "runtime/basis_change.h"
#include "runtime/replay.h"

namespace fheaccel {

Poly sample_uniform(const RingPtr& ring, const Basis& basis, const Seed& seed, Word stream) {
  const Replay::Constants at_once;
  Poly out(ring, ring->log_n());
  std::vector<UniformLimb> limbs;
  for (int prime : basis) limbs.push_back({out.add_limb(prime), prime, stream});
  ring->kernels()->sample_uniform(seed, limbs);
  return out;
}

Poly sample_small(const RingPtr& ring, const Basis& basis, const Seed& seed,
                  const std::vector<uint64_t>& thresholds) {
  if (thresholds.size() > kMaxThresholds) throw std::invalid_argument("too many thresholds");
  const Replay::Constants at_once;
  const std::shared_ptr<Word> coefficients = ring->pool().take(ring->log_n());
  const Poly out(ring, ring->log_n(), basis);
  ring->kernels()->sample_small(seed, thresholds, coefficients.get());
  ring->kernels()->convert(ring->log_n(), {from_digits({coefficients.get()}, out)});
  return out;
}

}  // namespace fheaccel
