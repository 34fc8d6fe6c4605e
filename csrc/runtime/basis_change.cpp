#include "runtime/basis_change.h"

#include <algorithm>

namespace fheaccel {
namespace {

Word product_mod(const Ring& ring, const Basis& basis, Word q) {
  Word product = 1;
  for (int prime : basis) product = multiply_mod(product, ring.prime(prime), q);
  return product;
}

Basis without(Basis basis, const Basis& excluded) {
  const auto is_excluded = [&](int p) { return std::count(excluded.begin(), excluded.end(), p); };
  basis.erase(std::remove_if(basis.begin(), basis.end(), is_excluded), basis.end());
  return basis;
}

// Gathers conversions, then runs all their inverse NTTs in one call and the rest in another.
// With D the product of the source primes q[s] and y[s] = x * (D / q[s])^-1 mod q[s], the centred
// x mod D is the sum of y[s] * D / q[s], less D times the rounded sum of y[s] / q[s].
class ConversionBatch {
 public:
  explicit ConversionBatch(RingPtr ring) : ring_(std::move(ring)) {}

  // Starts a conversion of x, times the product of `multiplier`, modulo `sources`.
  void add(const Poly& x, const Basis& sources, const Basis& multiplier) {
    x.require(ring_, ring_->log_n());
    Poly& scaled = scratch_.emplace_back(ring_, ring_->log_n());
    Conversion& conversion = conversions_.emplace_back();
    for (int prime : sources) {
      const Word q = ring_->prime(prime);
      const Word cofactor = product_mod(*ring_, without(sources, {prime}), q);
      const Word factor =
          multiply_mod(product_mod(*ring_, multiplier, q), inverse_mod(cofactor, q), q);
      Word* limb = scaled.add_limb(prime);
      transforms_.push_back({x.limb(prime), limb, prime, factor});
      conversion.sources.push_back({limb, Word((uint64_t{1} << kQuotientBits) / q)});
    }
  }

  // The target receives `factor` times the latest conversion.
  void add_target(const Conversion::Target& target, Word factor) {
    const Basis& sources = scratch_.back().basis();
    const Word q = ring_->prime(target.prime);
    // Products of the primes before each source, and then of those after it.
    std::vector<Word> row{factor};
    for (int prime : sources) row.push_back(multiply_mod(row.back(), ring_->prime(prime), q));
    row.back() = (q - row.back()) % q;
    Word after = 1;
    for (size_t s = sources.size(); s-- > 0;) {
      row[s] = multiply_mod(row[s], after, q);
      after = multiply_mod(after, ring_->prime(sources[s]), q);
    }
    Conversion& conversion = conversions_.back();
    conversion.targets.push_back(target);
    conversion.matrix.insert(conversion.matrix.end(), row.begin(), row.end());
  }

  void run() const {
    ring_->kernels()->inverse_ntt(ring_->log_n(), transforms_);
    ring_->kernels()->convert(ring_->log_n(), conversions_);
  }

 private:
  RingPtr ring_;
  std::vector<Poly> scratch_;
  std::vector<Transform> transforms_;
  std::vector<Conversion> conversions_;
};

}  // namespace

std::vector<Poly> mod_up(const Poly& x, const std::vector<Basis>& digits, const Basis& basis) {
  ConversionBatch batch(x.ring());
  std::vector<Poly> raised;
  for (const Basis& digit : digits) {
    batch.add(x, digit, {});
    Poly& out = raised.emplace_back(x.ring(), x.log_size());
    for (int prime : basis) {
      if (std::count(digit.begin(), digit.end(), prime)) {
        out.share_limb(prime, x);
      } else {
        batch.add_target({out.add_limb(prime), prime, nullptr, 0}, 1);
      }
    }
  }
  batch.run();
  return raised;
}

// With D the dropped primes and A the added ones, the result is (x * A - (x * A mod D)) / D.
std::vector<Poly> mod_switch(const std::vector<Poly>& polys, const Basis& basis,
                             const Integer& factor) {
  const RingPtr& ring = polys.at(0).ring();
  ConversionBatch batch(ring);
  std::vector<Poly> results;
  for (const Poly& x : polys) {
    const Basis dropped = without(x.basis(), basis), added = without(basis, x.basis());
    if (dropped.empty()) throw std::invalid_argument("a change of modulus drops some prime");
    batch.add(x, dropped, added);
    Poly& out = results.emplace_back(ring, ring->log_n());
    for (int prime : basis) {
      const Word q = ring->prime(prime);
      const Word scale =
          multiply_mod(factor.modulo(q), inverse_mod(product_mod(*ring, dropped, q), q), q);
      const Word* kept = x.has(prime) ? x.limb(prime) : nullptr;
      batch.add_target(
          {out.add_limb(prime), prime, kept, multiply_mod(scale, product_mod(*ring, added, q), q)},
          (q - scale) % q);
    }
  }
  batch.run();
  return results;
}

Conversion from_digits(const std::vector<const Word*>& digits, const Poly& out) {
  Conversion conversion;
  for (const Word* digit : digits) conversion.sources.push_back({digit, 0});
  // The top digit over 2^30 rounds to the sign bit.
  conversion.sources.back().weight = Word{1} << (kQuotientBits - kWordBits);
  for (int prime : out.basis()) {
    const Word q = out.ring()->prime(prime);
    conversion.targets.push_back({out.limb(prime), prime, nullptr, 0});
    Word place = 1;
    for (size_t d = 0; d < digits.size(); ++d, place = multiply_mod(place, kWordMask + 1, q)) {
      conversion.matrix.push_back(place);
    }
    conversion.matrix.push_back(q - place);
  }
  return conversion;
}

}  // namespace fheaccel
