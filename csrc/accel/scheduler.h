// Gives every operation its registers, its unit and its cycle, and adds the loads and stores.
#pragma once

#include <string>

#include "accel/code.h"

namespace fheaccel::accel {

// Operands are read from `start` for `cycles`, and the result is written from `ready` for as long.
// A reader may follow right behind a writer, and a writer behind a reader, so the units chain.
struct Instruction {
  Cycle start, cycles, ready;
  int32_t opcode, chip, unit, pipeline;
  int32_t role;       // Of a limb that is loaded or stored. A spill's is kSpilled.
  int32_t operation;  // In the code, or the limb that is loaded or stored.
  int32_t out;        // Registers, or -1.
  std::array<int32_t, 3> in;
};
constexpr int32_t kSpilled = int32_t(Role::kSeededKey) + 1;

struct Schedule {
  Code code;
  std::vector<Instruction> instructions;
  Cycle cycles = 0;
};

Schedule make_schedule(Code code, const Machine& machine);

// One chip's instructions in the order of their cycles (docs/internals/projection.md).
std::string listing(const Schedule& schedule, int chip);

}  // namespace fheaccel::accel
