#define FHEACCEL_LANES 16
#include "kernels/cpu/instruction_set.h"

const fheaccel::cpu::LimbKernels fheaccel::cpu::kAvx512 = kKernels;
