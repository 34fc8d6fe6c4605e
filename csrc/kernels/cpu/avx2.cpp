#define FHEACCEL_LANES 8
#include "kernels/cpu/instruction_set.h"

const fheaccel::cpu::LimbKernels fheaccel::cpu::kAvx2 = kKernels;
