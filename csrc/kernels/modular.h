// Arithmetic modulo a prime below 2^30, for host and device code. The two spare bits let values
// stay below 4q between butterflies, and let 16 products add up in 64 bits.
#pragma once

#include <cstdint>

// Internal linkage, because each instruction set's file compiles its own copy.
#ifdef __CUDACC__
#define FHEACCEL_INLINE static __host__ __device__ __forceinline__
#else
#define FHEACCEL_INLINE static inline __attribute__((always_inline))
#endif

namespace fheaccel {

using Word = uint32_t;
constexpr int kWordBits = 30;
constexpr int kQuotientBits = 56;  // The fixed point of a base conversion's quotient.
constexpr Word kWordMask = (Word{1} << kWordBits) - 1;

// These four divide, and are for preparing constants.
FHEACCEL_INLINE Word multiply_mod(Word a, Word b, Word q) { return uint64_t{a} * b % q; }

FHEACCEL_INLINE Word power_mod(Word base, Word exponent, Word q) {
  Word result = 1;
  for (; exponent != 0; exponent >>= 1, base = multiply_mod(base, base, q)) {
    if (exponent & 1) result = multiply_mod(result, base, q);
  }
  return result;
}

FHEACCEL_INLINE Word inverse_mod(Word a, Word q) { return power_mod(a, q - 2, q); }

// floor(w * 2^32 / q), the companion of w < q in Shoup's product.
FHEACCEL_INLINE Word shoup_companion(Word w, Word q) { return (uint64_t{w} << 32) / q; }

// w * 2^32 mod q, which cancels the division in a Montgomery reduction.
FHEACCEL_INLINE Word to_montgomery(Word w, Word q) { return (uint64_t{w} << 32) % q; }

// 1 / q modulo 2^32; each Newton step doubles the three bits that q itself has right.
FHEACCEL_INLINE Word montgomery_inverse(Word q) {
  Word inverse = q;
  for (int step = 0; step < 4; ++step) inverse *= 2 - q * inverse;
  return inverse;
}

// With c the centred form of a residue of `modulus`, and halves rounded up, this is
//   round(c / 2^shift) - 2^bits * round(c / 2^(shift + bits)),
// which is at most 2^(bits - 1) in magnitude. A residue's digits, each times 2^shift, add up to c.
struct Digit {
  Word modulus;
  int shift, bits;
};

// In two's complement. The bias keeps the shifts unsigned, and cancels.
template <class Words>
FHEACCEL_INLINE Words digit_of(Words y, Digit digit) {
  const Words biased = (y > digit.modulus / 2 ? y - digit.modulus : y) + (Word{1} << kWordBits);
  const int low = digit.shift, high = low + digit.bits < kWordBits ? low + digit.bits : kWordBits;
  const Words above = (biased + (Word{1} << high >> 1)) >> high;
  return ((biased + (Word{1} << low >> 1)) >> low) - (above << (high - low));
}

// A multiple of q that makes any digit positive, and leaves it below 2^31.
FHEACCEL_INLINE Word digit_offset(Word q) { return (kWordMask / 2 / q + 1) * q; }

FHEACCEL_INLINE Word bit_reverse(Word i, int bits) {
#ifdef __CUDA_ARCH__
  return __brev(i) >> (32 - bits);
#else
  i = (i >> 1 & 0x55555555) | (i & 0x55555555) << 1;
  i = (i >> 2 & 0x33333333) | (i & 0x33333333) << 2;
  i = (i >> 4 & 0x0f0f0f0f) | (i & 0x0f0f0f0f) << 4;
  return uint64_t{__builtin_bswap32(i)} >> (32 - bits);
#endif
}

// Word i of x(X^galois) in the NTT domain is this word of x. Aligned runs of 2^k words map to
// aligned runs, for every k.
FHEACCEL_INLINE Word automorphism_source(Word i, Word galois, int log_n) {
  const Word exponent = (2 * bit_reverse(i, log_n) + 1) * galois;
  return bit_reverse(exponent >> 1 & ((Word{1} << log_n) - 1), log_n);
}

}  // namespace fheaccel
