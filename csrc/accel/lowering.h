// From one rank's tape to its chip's operations, in an order that keeps few limbs alive.
#pragma once

#include "accel/code.h"

namespace fheaccel::accel {

struct ChipCode {
  std::vector<Operation> operations;
  // Their limbs are the code's. Nothing writes the received ones until they are routed.
  std::vector<Tape::Exchange> exchanges;
};

// Adds the chip's limbs, factors and names to the code.
ChipCode lower(const Tape& tape, int chip, const Machine& machine, Code& code);

}  // namespace fheaccel::accel
