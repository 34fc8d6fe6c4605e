// Modular arithmetic on kLanes words at once, in the compiler's vector types. A file defines
// FHEACCEL_LANES and includes instruction_set.h; its compiler flags choose the instructions.
#pragma once

#include <utility>

#include "kernels/cpu/limb_kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace fheaccel::cpu {
namespace {

constexpr int kLanes = FHEACCEL_LANES;
constexpr size_t kLineWords = 16;
#if (FHEACCEL_LANES == 16 && defined(__AVX512F__)) || (FHEACCEL_LANES == 8 && defined(__AVX2__))
#define FHEACCEL_X86_VECTORS
#endif
typedef Word Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef Word UnalignedVec __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));
typedef uint64_t WideVec __attribute__((vector_size(4 * kLanes)));

FHEACCEL_INLINE Vec load(const Word* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
FHEACCEL_INLINE void store(Word* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }
FHEACCEL_INLINE Vec broadcast(Word w) { return Vec{} + w; }

#if FHEACCEL_LANES == 8 && defined(__AVX2__)
constexpr bool kHasHalves = true;
FHEACCEL_INLINE Vec load_in_both_halves(const Word* from) {
  return Vec(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
#else
constexpr bool kHasHalves = false;
FHEACCEL_INLINE Vec load_in_both_halves(const Word* from) { return load(from); }
#endif

// The 64-bit products of the even lanes.
FHEACCEL_INLINE WideVec multiply_even(Vec a, Vec b) {
#if FHEACCEL_LANES == 16 && defined(__AVX512F__)
  return WideVec(_mm512_mul_epu32(__m512i(a), __m512i(b)));
#elif FHEACCEL_LANES == 8 && defined(__AVX2__)
  return WideVec(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#else
  WideVec product;
  for (int i = 0; i < kLanes / 2; ++i) product[i] = uint64_t{a[2 * i]} * b[2 * i];
  return product;
#endif
}

FHEACCEL_INLINE Vec permute(Vec v, Vec sources) {
#if FHEACCEL_LANES == 16 && defined(__AVX512F__)
  return Vec(_mm512_permutexvar_epi32(__m512i(sources), __m512i(v)));
#elif FHEACCEL_LANES == 8 && defined(__AVX2__)
  return Vec(_mm256_permutevar8x32_epi32(__m256i(v), __m256i(sources)));
#else
  Vec permuted;
  for (int i = 0; i < kLanes; ++i) permuted[i] = v[sources[i]];
  return permuted;
#endif
}

template <int (*kSource)(int), int... kLane>
FHEACCEL_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Vec{std::integral_constant<Word, kSource(kLane)>::value...});
#endif
}

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <int (*kSource)(int)>
FHEACCEL_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, kLanes>{});
}

constexpr int odd_neighbour(int lane) { return lane | 1; }
constexpr int odd_from_second(int lane) { return lane + (lane & 1) * kLanes; }

FHEACCEL_INLINE Vec lane_numbers() {
  Vec numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

FHEACCEL_INLINE Vec odd_lanes(Vec v) { return shuffle<odd_neighbour>(v, v); }

// In these two the load itself moves the words, where it can, and leaves the arithmetic units free.
FHEACCEL_INLINE Vec load_broadcast(const Word* from) {
#ifdef FHEACCEL_X86_VECTORS
  Vec v;
  asm("vpbroadcastd %1, %0" : "=v"(v) : "m"(*from));
  return v;
#else
  return broadcast(*from);
#endif
}

FHEACCEL_INLINE Vec load_odd_lanes(const Vec* from) {
#ifdef FHEACCEL_X86_VECTORS
  Vec odd;
  asm("vmovshdup %1, %0" : "=v"(odd) : "m"(*from));
  return odd;
#else
  return odd_lanes(*from);
#endif
}

// The upper words of the even lanes' and the odd lanes' products, back in their lanes.
FHEACCEL_INLINE Vec upper_words(WideVec even, WideVec odd) {
#if FHEACCEL_LANES == 16 && defined(__AVX512F__)
  return Vec(_mm512_mask_shuffle_epi32(__m512i(odd), 0x5555, __m512i(even), _MM_PERM_DDBB));
#else
  return shuffle<odd_from_second>(Vec(even >> 32), Vec(odd));
#endif
}

FHEACCEL_INLINE Vec multiply_high(Vec a, Vec b) {
  return upper_words(multiply_even(a, b), multiply_even(odd_lanes(a), odd_lanes(b)));
}

// From [0, 2 * bound) to [0, bound).
FHEACCEL_INLINE Vec reduce_once(Vec x, Vec bound) {
  const Vec less = x - bound;
  return less < x ? less : x;
}

// A residue prepared for Shoup's product.
struct Multiplier {
  Vec value, companion, odd_companion;

  Multiplier(Vec w, Vec shoup, Vec odd) : value(w), companion(shoup), odd_companion(odd) {}
  Multiplier(Word w, Word shoup)
      : value(broadcast(w)), companion(broadcast(shoup)), odd_companion(companion) {}
};

FHEACCEL_INLINE Multiplier multiplier_for(Word w, Word q) { return {w, shoup_companion(w, q)}; }

// Keeps the compiler from spreading a difference over its uses, which costs more instructions.
FHEACCEL_INLINE Vec computed_once(Vec v) {
#ifdef FHEACCEL_X86_VECTORS
  asm("" : "+v"(v));
#endif
  return v;
}

#ifdef FHEACCEL_X86_VECTORS
#define FHEACCEL_VECTOR "v"
#else
#define FHEACCEL_VECTOR "m"
#endif
// The first makes the compiler forget what it knows of x and y, and the second compute them.
FHEACCEL_INLINE void forget(Vec& x, Vec& y) {
  asm volatile("" : "+" FHEACCEL_VECTOR(x), "+" FHEACCEL_VECTOR(y));
}
FHEACCEL_INLINE void need(Vec x, Vec y) {
  asm volatile("" : : FHEACCEL_VECTOR(x), FHEACCEL_VECTOR(y));
}

// From any x to [0, 2q). `odd_x` has its odd lanes in the even ones.
FHEACCEL_INLINE Vec multiply(Vec x, Vec odd_x, const Multiplier& w, Vec q) {
  const Vec quotient =
      upper_words(multiply_even(x, w.companion), multiply_even(odd_x, w.odd_companion));
  return computed_once(x * w.value - quotient * q);
}

FHEACCEL_INLINE Vec multiply(Vec x, const Multiplier& w, Vec q) {
  return multiply(x, odd_lanes(x), w, q);
}

// A prime's constants in every lane, to be made outside the loops.
struct Modulus {
  Vec q, inverse, upper_bound;

  Modulus() = default;
  explicit Modulus(const Prime& prime)
      : q(broadcast(prime.q)),
        inverse(broadcast(prime.montgomery_inverse)),
        upper_bound(Vec(WideVec{} + (uint64_t{2 * prime.q} << 32))) {}
};

// A 64-bit sum in each lane of products below 2^30 * q. It holds kCapacity of them, and half as
// many more after each fold.
struct Accumulator {
  static constexpr int kCapacity = 16;
  WideVec even{}, odd{};

  __attribute__((always_inline)) void add(Vec x, Vec odd_x, Vec y, Vec odd_y) {
    even += multiply_even(x, y);
    odd += multiply_even(odd_x, odd_y);
  }

  static constexpr bool is_full(int terms) {
    return terms >= kCapacity && terms % (kCapacity / 2) == 0;
  }

  // Takes the upper words from [0, 4q) to [0, 2q).
  __attribute__((always_inline)) void fold(const Modulus& m) {
    even = WideVec(reduce_once(Vec(even), m.upper_bound));
    odd = WideVec(reduce_once(Vec(odd), m.upper_bound));
  }

  // Montgomery's reduction: the sum over 2^32, in [0, 3q). Half a capacity needs no fold first.
  __attribute__((always_inline)) Vec reduce(const Modulus& m, int terms) {
    if (terms > kCapacity / 2) fold(m);
    return m.q + upper_words(even - multiply_even(Vec(multiply_even(Vec(even), m.inverse)), m.q),
                             odd - multiply_even(Vec(multiply_even(Vec(odd), m.inverse)), m.q));
  }
};

}  // namespace
}  // namespace fheaccel::cpu
