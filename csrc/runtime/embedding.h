// The canonical embedding between n complex slots and 2n real coefficients. Slot j is the
// polynomial's value at exp(2 pi i * 5^j / 4n).
//
// The results are the same bits on every machine: the roots come from integer arithmetic, the
// operations have one order, and this file is compiled without fused multiply-adds.
#pragma once

#include <complex>
#include <vector>

#include "kernels/backend.h"

namespace fheaccel {

using Complex = std::complex<double>;

// exp(2 pi i * k / kRootOrder) for every k below kRootOrder.
constexpr size_t kRootOrder = size_t{2} << kMaxLogSize;
const std::vector<Complex>& roots_of_unity();

// Entry half + j serves butterfly j of the stage that joins runs of `half` slots. The parts are
// kept apart so that the loops vectorise.
struct StageTwiddles {
  std::vector<double> real, imaginary;
};
const StageTwiddles& stage_twiddles();

void slots_to_coefficients(const Complex* slots, int log_slots, double* coefficients);
void coefficients_to_slots(const double* coefficients, int log_slots, Complex* slots);

}  // namespace fheaccel
