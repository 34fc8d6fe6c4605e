#include "runtime/embedding.h"

#include "kernels/wipe.h"
#include "runtime/fork.h"

namespace fheaccel {
namespace {

constexpr int kFractionBits = 62;
constexpr uint64_t kQuarterPi = 0x3243f6a8885a308d;  // Times 2^62.

// The root for k in the first octant, by Taylor's series in fixed point.
Complex octant_root(size_t k) {
  const __int128 angle = __int128{kQuarterPi} * k / (kRootOrder / 8);
  int64_t parts[2] = {0, 0};
  int64_t term = int64_t{1} << kFractionBits;
  for (int power = 0; term != 0; ++power) {
    parts[power % 2] += power % 4 < 2 ? term : -term;
    term = static_cast<int64_t>(term * angle >> kFractionBits) / (power + 1);
  }
  constexpr double kUnit = 1.0 / (int64_t{1} << kFractionBits);
  return {parts[0] * kUnit, parts[1] * kUnit};
}

// `half` is a constant for the shortest runs, whose loops then vectorise across them.
template <size_t kHalf>
using Short = std::integral_constant<size_t, kHalf>;

template <bool kInverse, class Size>
void butterflies(double* __restrict real, double* __restrict imaginary, size_t count, Size half) {
  const StageTwiddles& twiddles = stage_twiddles();
  const double* __restrict c = &twiddles.real[half];
  const double* __restrict s = &twiddles.imaginary[half];
  for (size_t run = 0; run < count; run += 2 * half) {
    double *re = real + run, *im = imaginary + run;
    for (size_t j = 0; j < half; ++j) {
      const double xr = re[j], xi = im[j], yr = re[j + half], yi = im[j + half];
      if constexpr (kInverse) {
        re[j] = xr + yr, im[j] = xi + yi;
        re[j + half] = (xr - yr) * c[j] + (xi - yi) * s[j];
        im[j + half] = (xi - yi) * c[j] - (xr - yr) * s[j];
      } else {
        const double tr = yr * c[j] - yi * s[j], ti = yr * s[j] + yi * c[j];
        re[j] = xr + tr, im[j] = xi + ti;
        re[j + half] = xr - tr, im[j + half] = xi - ti;
      }
    }
  }
}

}  // namespace

const std::vector<Complex>& roots_of_unity() {
  const NoFork until_made;
  // Never destroyed, nor the next: a daemon thread may still be encoding as the process ends.
  static const auto& table = *new auto([] {
    constexpr size_t kQuarter = kRootOrder / 4;
    std::vector<Complex> roots(kRootOrder);
    for (size_t k = 0; k <= kQuarter / 2; ++k) {
      roots[k] = octant_root(k);
      roots[kQuarter - k] = {roots[k].imag(), roots[k].real()};
    }
    for (size_t k = kQuarter; k < kRootOrder; ++k) {
      roots[k] = {-roots[k - kQuarter].imag(), roots[k - kQuarter].real()};
    }
    return roots;
  }());
  return table;
}

const StageTwiddles& stage_twiddles() {
  const NoFork until_made;
  static const auto& table = *new auto([] {
    StageTwiddles twiddles{std::vector<double>(kRootOrder / 4),
                           std::vector<double>(kRootOrder / 4)};
    for (size_t half = 1; half < kRootOrder / 4; half *= 2) {
      for (size_t j = 0, power = 1; j < half; ++j, power = power * 5 % (8 * half)) {
        const Complex root = roots_of_unity()[power * (kRootOrder / (8 * half))];
        twiddles.real[half + j] = root.real();
        twiddles.imaginary[half + j] = root.imag();
      }
    }
    return twiddles;
  }());
  return table;
}

void slots_to_coefficients(const Complex* slots, int log_slots, double* coefficients) {
  const size_t count = size_t{1} << log_slots;
  std::vector<double> real(count), imaginary(count);
  for (size_t i = 0; i < count; ++i) real[i] = slots[i].real(), imaginary[i] = slots[i].imag();
  for (size_t half = count / 2; half > 4; half /= 2) {
    butterflies<true>(real.data(), imaginary.data(), count, half);
  }
  if (count > 4) butterflies<true>(real.data(), imaginary.data(), count, Short<4>());
  if (count > 2) butterflies<true>(real.data(), imaginary.data(), count, Short<2>());
  if (count > 1) butterflies<true>(real.data(), imaginary.data(), count, Short<1>());
  const double normaliser = 1.0 / count;
  for (size_t i = 0; i < count; ++i) {
    const size_t source = bit_reverse(i, log_slots);
    coefficients[i] = real[source] * normaliser;
    coefficients[count + i] = imaginary[source] * normaliser;
  }
}

void coefficients_to_slots(const double* coefficients, int log_slots, Complex* slots) {
  const size_t count = size_t{1} << log_slots;
  WipedVector<double> real(count), imaginary(count);  // They hold a decryption.
  for (size_t i = 0; i < count; ++i) {
    const size_t source = bit_reverse(i, log_slots);
    real[i] = coefficients[source], imaginary[i] = coefficients[count + source];
  }
  for (size_t half = 1; half < count; half *= 2) {
    butterflies<false>(real.data(), imaginary.data(), count, half);
  }
  for (size_t i = 0; i < count; ++i) slots[i] = {real[i], imaginary[i]};
}

}  // namespace fheaccel
