// Joins the chips' operations into one list, and takes their messages link by link.
#pragma once

#include "accel/code.h"

namespace fheaccel::accel {

// From a tape for each chip.
Code make_code(const std::vector<const Tape*>& tapes, const Machine& machine);

}  // namespace fheaccel::accel
