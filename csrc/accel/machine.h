// The chips that a schedule is made for. All times are in cycles.
#pragma once

#include <array>
#include <cstdint>

namespace fheaccel::accel {

using Cycle = int64_t;

enum Unit : int32_t {
  kNttUnit,
  kAutomorphismUnit,
  kTransposeUnit,
  kMultiplyUnit,
  kAddUnit,
  kGenerateUnit,
  kConvertUnit,
  kBufferPort,  // Writes a conversion unit's inputs.
  kMemory,
  kLink,
  kUnitKinds,
};

struct Machine {
  struct Pipelines {
    int count = 0;
    Cycle cycles = 0;   // For a whole limb.
    Cycle latency = 1;  // From a word going in to its result.
    int transposes = 0;
  };

  // Those that are absent leave their work to the multipliers; keys then come whole from memory.
  std::array<Pipelines, kUnitKinds> units;
  bool accumulates = false;  // Whether a multiplier also adds.
  int converter_inputs = 0, converter_buffers = 0;
  int registers = 0;  // Each holds a limb.
  int log_n = 0;
  bool loads_short_limbs = false;  // Or else a periodic plaintext takes as long as any limb.

  // Without a switch, neighbours share a link, and so do the last and the first in a closed ring.
  bool has_switch = false, is_closed_ring = false;
  // For a steady state: the given limbs that fit are on the chip from the start.
  bool is_warm = false;

  bool has(Unit unit) const { return units[unit].count > 0; }
};

}  // namespace fheaccel::accel
