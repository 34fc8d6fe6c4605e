// The network that F1 and REED permute a vector with, in place of a crossbar.
#pragma once

#include "kernels/chips/tile.h"

namespace fheaccel::chips {

// An automorphism moves the value at psi^(2k + 1) from place k to place k * step + step / 2 modulo
// N, where `step` is the inverse of the Galois element. Places are stored in bit-reversed order, so
// the low bits of a place are its row of any matrix, and the high bits its column.
struct AutomorphismJob {
  const Word* in;
  Word step;

  // Where the first word of a stored row goes: the low bits are its row, and the rest its column.
  FHEACCEL_IN_BLOCK Word destination(Word row, Shape shape) const {
    return bit_reverse(row, shape.log_rows) * step + step / 2;
  }
};

// Moves place j of each lane's vector to place start(lane) + j * step modulo its length. The step
// is odd, so a bit of the destination flips or not by the lower bits of j alone. In bit-reversed
// order that makes a binary tree: each stage joins neighbouring batches, in order or exchanged.
template <class Block, class Start>
FHEACCEL_IN_BLOCK void shuffle_tree(Block block, int log_length, Word step, Start start) {
  const Word spare = 1 << log_length;
  block.each_lane(1, [=](Word, Word lane) { block.at(spare, lane) = start(lane); });
  for (int log_batch = 0; log_batch < log_length; ++log_batch) {
    block.each_lane(1 << (log_length - 1), [=](Word pair, Word lane) {
      const Word i = lower_of_pair(pair, log_batch);
      const Word destination = block.at(spare, lane) + bit_reverse(i, log_length) * step;
      const Word exchange = 0 - (destination >> (log_length - 1 - log_batch) & 1);
      Word &low = block.at(i, lane), &high = block.at(i + (1 << log_batch), lane);
      const Word a = low, b = high, difference = (a ^ b) & exchange;
      low = a ^ difference;
      high = b ^ difference;
    });
  }
}

}  // namespace fheaccel::chips
