// The roots of unity that fix the NTT, for every back end and for files.
#pragma once

#include <vector>

#include "kernels/modular.h"

namespace fheaccel {

// psi = g^((q - 1) / 2N) for the least quadratic non-residue g.
Word primitive_root(Word q, int log_n);

// Entry i is psi^bit_reverse(i). Butterfly group g of a stage with m groups takes entry m + g. The
// inverse of that twiddle is minus entry 2m - 1 - g, so one table serves both directions.
std::vector<Word> twiddle_table(Word q, int log_n);

}  // namespace fheaccel
