#include "runtime/basis_change.h"

namespace fheaccel {

std::vector<Poly> mod_up(const std::vector<Poly>& polys, const std::vector<Basis>& digits,
                         const Basis& basis, const Spread& spread, const Meanwhile& meanwhile) {
  Conversions conversions(polys.at(0).ring());
  std::vector<Poly> raised;
  for (const Poly& x : polys) {
    for (const Basis& digit : digits) {
      conversions.add(x, digit, {});
      Poly& out = raised.emplace_back(x.ring(), x.log_size());
      for (int prime : basis) {
        if (contains(digit, prime)) {
          out.share_limb(prime, x);
        } else {
          conversions.add_target({out.add_limb(prime), prime, nullptr, 0}, 1);
        }
      }
    }
  }
  conversions.run(spread, polys.size(), meanwhile);
  return raised;
}

std::vector<Poly> split_limbs(const std::vector<Poly>& polys, const std::vector<Basis>& digits,
                              int bits, const Basis& basis, const Spread& spread,
                              const Meanwhile& meanwhile) {
  const RingPtr& ring = polys.at(0).ring();
  Conversions conversions(ring);
  std::vector<Poly> raised;
  for (const Poly& x : polys) {
    int shift = 0;
    for (size_t d = 0; d < digits.size(); ++d) {
      shift = d > 0 && digits[d] == digits[d - 1] ? shift + bits : 0;
      if (digits[d].size() != 1 || bits < 1 || bits > kWordBits || shift >= kWordBits) {
        throw std::invalid_argument("a digit in a base lies within one limb");
      }
      if (shift == 0) conversions.add(x, digits[d], {});
      const Digit digit{ring->prime(digits[d][0]), shift, bits};
      Poly& out = raised.emplace_back(ring, x.log_size());
      for (int prime : basis)
        conversions.add_target({out.add_limb(prime), prime, nullptr, 0}, digit);
    }
  }
  conversions.run(spread, polys.size(), meanwhile);
  return raised;
}

// With D the dropped primes and A the added ones, the result is (x * A - (x * A mod D)) / D.
std::vector<Poly> mod_switch(const std::vector<Poly>& polys, const Basis& from, const Basis& to,
                             const Spread& spread, const Integer& factor) {
  const RingPtr& ring = polys.at(0).ring();
  const Basis dropped = without(from, to), added = without(to, from);
  if (dropped.empty()) throw std::invalid_argument("a change of modulus drops some prime");
  Conversions conversions(ring);
  std::vector<Poly> results;
  for (const Poly& x : polys) {
    conversions.add(x, dropped, added);
    Poly& out = results.emplace_back(ring, ring->log_n());
    for (int prime : spread.team.share(to)) {
      const Word q = ring->prime(prime);
      const Word scale =
          multiply_mod(factor.modulo(q), inverse_mod(product_mod(*ring, dropped, q), q), q);
      const Word* kept = contains(from, prime) ? x.limb(prime) : nullptr;
      conversions.add_target(
          {out.add_limb(prime), prime, kept, multiply_mod(scale, product_mod(*ring, added, q), q)},
          (q - scale) % q);
    }
  }
  conversions.run(spread, polys.size(), {});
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
