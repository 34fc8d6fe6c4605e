#include "runtime/encoding.h"

#include <algorithm>
#include <cmath>

#include "runtime/basis_change.h"

namespace fheaccel {
namespace {

constexpr int kMaxCoefficientBits = 120;

int digits_needed(const double* coefficients, size_t count) {
  double largest = 0;
  for (size_t i = 0; i < count; ++i) {
    if (!(std::abs(coefficients[i]) < std::ldexp(1.0, kMaxCoefficientBits - 2))) {
      throw std::invalid_argument("a coefficient is too large to encode, or not a number");
    }
    largest = std::max(largest, std::abs(coefficients[i]));
  }
  // Rounding may carry into one more bit, and the sign takes another.
  return (std::ilogb(largest + 1) + 2) / kWordBits + 1;
}

template <class Signed>
void write_digits(const double* coefficients, size_t count, int digits, size_t size, Word* out) {
  const size_t stride = size / count;
  for (size_t i = 0; i < count; ++i) {
    auto value = static_cast<Signed>(std::rint(coefficients[i]));
    for (int d = 0; d < digits; ++d, value >>= kWordBits) {
      out[d * size + i * stride] = static_cast<Word>(value) & kWordMask;
    }
  }
}

// `next` gives each polynomial's coefficients in turn.
template <class Next>
std::vector<Poly> round_and_reduce(const RingPtr& ring, const Basis& basis, size_t count,
                                   int log_degree, Next next) {
  const int log_size = std::max(log_degree, kMinLogSize);
  const size_t degree = size_t{1} << log_degree, size = size_t{1} << log_size;
  std::vector<Poly> polys;
  std::vector<Conversion> conversions;
  std::vector<std::shared_ptr<Word>> scratch;
  std::vector<Word> words;
  for (size_t p = 0; p < count; ++p) {
    const Poly& out = polys.emplace_back(Poly(ring, log_size, basis).as(Role::kPlaintext));
    int digits = 1;
    if (ring->computes()) {
      const double* coefficients = next(p);
      digits = digits_needed(coefficients, degree);
      words.assign(digits * size, 0);
      const auto write = digits * kWordBits < 64 ? write_digits<int64_t> : write_digits<__int128>;
      write(coefficients, degree, digits, size, words.data());
    }
    std::vector<const Word*> limbs;
    for (int d = 0; d < digits; ++d) {
      Word* limb = scratch.emplace_back(ring->pool().take(log_size)).get();
      ring->kernels()->upload(limb, words.data() + d * size, size);
      limbs.push_back(limb);
    }
    conversions.push_back(from_digits(limbs, out));
  }
  ring->kernels()->convert(log_size, conversions);
  return polys;
}

}  // namespace

std::vector<Poly> from_coefficients(const RingPtr& ring, const Basis& basis,
                                    const double* coefficients, size_t count, int log_degree) {
  return round_and_reduce(ring, basis, count, log_degree,
                          [&](size_t p) { return coefficients + (p << log_degree); });
}

std::vector<Poly> encode(const RingPtr& ring, const Basis& basis, const Complex* slots,
                         size_t count, int log_slots, double scale) {
  std::vector<double> coefficients(size_t{2} << log_slots);
  return round_and_reduce(ring, basis, count, log_slots + 1, [&](size_t p) {
    slots_to_coefficients(slots + (p << log_slots), log_slots, coefficients.data());
    for (double& coefficient : coefficients) coefficient *= scale;
    return coefficients.data();
  });
}

}  // namespace fheaccel
