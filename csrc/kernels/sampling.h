// ChaCha20 (RFC 8439) and the distributions drawn from it. W is a word, or a vector of words that
// computes a block in each lane. Nothing here branches on, or indexes by, a random value.
#pragma once

#include "kernels/modular.h"

namespace fheaccel {

struct Seed {
  Word key[8];
};
struct Nonce {
  Word words[3];
};
constexpr int kMaxThresholds = 64;

template <class W>
FHEACCEL_INLINE void chacha_step(W& a, const W& b, W& d, int rotation) {
  a += b;
  d ^= a;
  d = d << rotation | d >> (32 - rotation);
}

template <class W>
FHEACCEL_INLINE void chacha_quarter_round(W& a, W& b, W& c, W& d) {
  chacha_step(a, b, d, 16);
  chacha_step(c, d, b, 12);
  chacha_step(a, b, d, 8);
  chacha_step(c, d, b, 7);
}

template <class W>
FHEACCEL_INLINE void chacha20_block(const Seed& seed, W counter, const Nonce& nonce, W (&x)[16]) {
  W initial[16] = {W{} + 0x61707865u, W{} + 0x3320646eu, W{} + 0x79622d32u, W{} + 0x6b206574u};
  for (int i = 0; i < 8; ++i) initial[4 + i] = W{} + seed.key[i];
  initial[12] = counter;
  for (int i = 0; i < 3; ++i) initial[13 + i] = W{} + nonce.words[i];
  for (int i = 0; i < 16; ++i) x[i] = initial[i];
  for (int double_round = 0; double_round < 10; ++double_round) {
    chacha_quarter_round(x[0], x[4], x[8], x[12]);
    chacha_quarter_round(x[1], x[5], x[9], x[13]);
    chacha_quarter_round(x[2], x[6], x[10], x[14]);
    chacha_quarter_round(x[3], x[7], x[11], x[15]);
    chacha_quarter_round(x[0], x[5], x[10], x[15]);
    chacha_quarter_round(x[1], x[6], x[11], x[12]);
    chacha_quarter_round(x[2], x[7], x[8], x[13]);
    chacha_quarter_round(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < 16; ++i) x[i] += initial[i];
}

// floor(r * q / 2^128) for the 128-bit r in four words, lowest first. That is within 2^-98 of
// uniform with no rejection, so any word of a limb can be made on its own. `multiply_high` gives
// the upper word of a product.
template <class W, class MultiplyHigh>
FHEACCEL_INLINE W uniform_residue(const W* r, W q, MultiplyHigh multiply_high) {
  W carry{};
  for (int i = 0; i < 4; ++i) {
    const W low = r[i] * q + carry;
    carry = multiply_high(r[i], q) + (W(low < carry) & 1);
  }
  return carry;
}

// The number of thresholds that the 64-bit (high, low) reaches, less half of them, in 30-bit two's
// complement. The thresholds are a symmetric distribution's cumulative table.
template <class W>
FHEACCEL_INLINE W small_sample(W low, W high, const uint64_t* thresholds, int count) {
  W value = W{} - Word(count / 2);
  for (int i = 0; i < count; ++i) {
    const Word upper = thresholds[i] >> 32, lower = Word(thresholds[i]);
    value += W((high > upper) | ((high == upper) & (low >= lower))) & 1;
  }
  return value & kWordMask;
}

}  // namespace fheaccel
