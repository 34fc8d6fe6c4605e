#define FHEACCEL_LANES 4
#include "kernels/cpu/instruction_set.h"

const fheaccel::cpu::LimbKernels fheaccel::cpu::kPortable = kKernels;
