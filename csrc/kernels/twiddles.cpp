#include "kernels/twiddles.h"

namespace fheaccel {

Word primitive_root(Word q, int log_n) {
  Word non_residue = 2;
  while (power_mod(non_residue, (q - 1) / 2, q) != q - 1) ++non_residue;
  return power_mod(non_residue, (q - 1) >> (log_n + 1), q);
}

std::vector<Word> twiddle_table(Word q, int log_n) {
  const Word psi = primitive_root(q, log_n), n = Word{1} << log_n;
  std::vector<Word> table(n, 1);
  for (Word groups = 1; groups < n; groups *= 2) {
    const Word step = power_mod(psi, n / (2 * groups), q);
    for (Word g = 0; g < groups; ++g) table[groups + g] = multiply_mod(table[g], step, q);
  }
  return table;
}

}  // namespace fheaccel
