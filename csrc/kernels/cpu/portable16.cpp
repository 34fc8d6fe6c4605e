// The AVX-512 path's width in portable instructions, so that any processor can test its logic.
#define FHEACCEL_LANES 16
#include "kernels/cpu/instruction_set.h"

const fheaccel::cpu::LimbKernels fheaccel::cpu::kPortable16 = kKernels;
