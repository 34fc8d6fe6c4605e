// One greedy pass in the code's order, as in F1 4.3 and 4.4. Each instruction takes the first
// cycles at which its operands, a register and a pipeline allow it, so loads and stores come as
// early as possible. The limb whose next use is farthest gives up its register (Belady's rule).
#include "accel/scheduler.h"

#include <limits>
#include <queue>
#include <set>
#include <tuple>

#include "accel/timeline.h"
#include "runtime/interrupt.h"

namespace fheaccel::accel {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();
// A register that has only just been freed allows no work ahead, so one in so many is kept free.
constexpr int kRegistersPerSpare = 4;
constexpr int kSwitchRegisters = 1024;

// The passes over a register so far. Words stream in order, so the next pass may follow right
// behind them, as long as it overtakes none.
struct Passes {
  Cycle start = 0, end = 0;

  void add(Cycle from, Cycle cycles) {
    start = std::max(start, from);
    end = std::max(end, from + cycles);
  }
  Cycle earliest(Cycle cycles) const { return std::max(start, end - cycles); }
};

class Scheduler {
 public:
  Scheduler(Schedule& schedule, const Machine& machine)
      : schedule_(schedule),
        code_(schedule.code),
        machine_(machine),
        states_(code_.limbs.size()),
        chips_(code_.chips + machine.has_switch),
        links_(2 * code_.chips) {
    for (int index = 0; index < int(chips_.size()); ++index) {
      Chip& chip = chips_[index];
      const bool is_switch = index == code_.chips;
      const int registers = is_switch ? kSwitchRegisters : machine.registers;
      chip.spare = std::max(registers / kRegistersPerSpare, 1);
      for (int r = 0; r < registers; ++r) chip.free.push({{}, r});
      for (int unit = 0; unit < kUnitKinds; ++unit)
        chip.units[unit].resize(machine.units[unit].count);
      // A switch adds at the rate of all its ports.
      if (is_switch) chip.units[kAddUnit].resize(code_.chips);
      chip.buffers.resize(machine.converter_buffers * machine.units[kConvertUnit].count);
    }
  }

  void run() {
    find_uses();
    if (machine_.is_warm) preload();
    for (now_ = 0; now_ < int(code_.operations.size()); ++now_) {
      check_interrupt(now_);
      issue(code_.operations[now_]);
    }
  }

 private:
  struct State {
    int next_use = kNever;
    int in_register = -1;
    Passes written, used;
    Cycle stored = -1;
  };
  struct Buffer {
    Cycle written = 0, read = 0;  // Until when. It has one port, so nothing chains.
  };
  struct Free {
    Passes used;
    int index;
    bool operator>(const Free& other) const {
      return std::tie(used.end, index) > std::tie(other.used.end, other.index);
    }
  };
  struct Chip {
    size_t spare;
    std::priority_queue<Free, std::vector<Free>, std::greater<>> free;
    std::set<std::pair<int, LimbId>> held;  // By next use.
    std::array<std::vector<Timeline>, kUnitKinds> units;
    std::vector<Buffer> buffers;
  };

  void find_uses() {
    uses_after_.resize(code_.operations.size());
    for (int index = code_.operations.size(); index-- > 0;) {
      check_interrupt(index);
      const auto& in = code_.operations[index].in;
      for (int i = 0; i < 3; ++i) {
        if (in[i] != kNoLimb) uses_after_[index][i] = states_[in[i]].next_use;
      }
      for (LimbId limb : in) {
        if (limb != kNoLimb) states_[limb].next_use = index;
      }
    }
    for (size_t limb = 0; limb < states_.size(); ++limb) {
      if (code_.limbs[limb].is_given) states_[limb].stored = 0;
    }
  }

  void preload() {
    for (const Operation& operation : code_.operations) {
      Chip& chip = chips_[operation.chip];
      for (LimbId limb : operation.in) {
        if (limb == kNoLimb || !code_.limbs[limb].is_given || states_[limb].in_register >= 0 ||
            chip.free.size() <= chip.spare) {
          continue;
        }
        Instruction load = transfer(Opcode::kLoad, limb);
        load.cycles = 0;
        load.out = allocate(chip).index;
        hold(limb, load);
      }
    }
  }

  void issue(const Operation& operation) {
    Chip& chip = chips_[operation.chip];
    Instruction made = describe(operation);
    for (int i = 0; i < 3; ++i) {
      if (operation.in[i] == kNoLimb) continue;
      const State& state = states_[operation.in[i]];
      if (state.in_register < 0) load(operation.in[i]);
      made.in[i] = state.in_register;
      made.start = std::max(made.start, state.written.earliest(made.cycles));
    }
    if (operation.opcode == Opcode::kBuffer || operation.opcode == Opcode::kConvert) {
      const auto& [written, read] = chip.buffers[operation.buffer];
      made.start = std::max(made.start, operation.opcode == Opcode::kBuffer ? read : written);
    }
    const Cycle latency = latency_of(operation, made);
    if (operation.out != kNoLimb) {
      const auto [used, chosen] = result_register(operation, made.start + latency, made.cycles);
      made.out = chosen;
      made.start = std::max(made.start, used.earliest(made.cycles) - latency);
    }
    place(operation, made, latency);
    retire(operation, made);
  }

  Instruction describe(const Operation& operation) const {
    const Unit unit = unit_of(operation);
    return {0,
            machine_.units[unit].cycles,
            0,
            int32_t(operation.opcode),
            operation.chip,
            unit,
            0,
            0,
            now_,
            -1,
            {-1, -1, -1}};
  }

  Unit unit_of(const Operation& operation) const {
    const auto or_multiplier = [&](Unit unit) { return machine_.has(unit) ? unit : kMultiplyUnit; };
    switch (operation.opcode) {
      case Opcode::kGenerate:
        return kGenerateUnit;
      case Opcode::kNtt:
      case Opcode::kInverseNtt:
        return kNttUnit;
      case Opcode::kAutomorphism:
        return or_multiplier(kAutomorphismUnit);
      case Opcode::kAdd:
      case Opcode::kSubtract:
        return or_multiplier(kAddUnit);
      case Opcode::kBuffer:
        return kBufferPort;
      case Opcode::kConvert:
        return kConvertUnit;
      case Opcode::kSend:
        return kLink;
      default:
        return kMultiplyUnit;
    }
  }

  // The first word of a transform or a permutation depends on the last one of its operand.
  Cycle latency_of(const Operation& operation, const Instruction& made) const {
    if (operation.opcode == Opcode::kBuffer) return 0;
    const bool needs_all = made.unit == kNttUnit || operation.opcode == Opcode::kAutomorphism;
    return machine_.units[made.unit].latency + (needs_all ? made.cycles : 0);
  }

  // That of an operand which dies here, if nothing else keeps it busy for longer than a free one.
  Free result_register(const Operation& operation, Cycle wanted, Cycle cycles) {
    Chip& chip = chip_of(operation.out);
    if (!chip.free.empty()) wanted = std::max(wanted, chip.free.top().used.earliest(cycles));
    for (int i = 3; i-- > 0 && operation.opcode != Opcode::kSend;) {
      if (operation.in[i] == kNoLimb || uses_after_[now_][i] != kNever) continue;
      const State& state = states_[operation.in[i]];
      if (state.used.earliest(cycles) <= wanted) return {state.used, state.in_register};
    }
    return allocate(chip);
  }

  void place(const Operation& operation, Instruction& made, Cycle latency) {
    Chip& chip = chips_[operation.chip];
    const int transposes = machine_.has(kTransposeUnit) ? machine_.units[made.unit].transposes : 0;
    const Machine::Pipelines& transposer = machine_.units[kTransposeUnit];
    if (transposes)
      made.start = choose(chip.units[kTransposeUnit], made.start, transposer.cycles).first;
    if (made.unit == kLink) {
      made.pipeline = link_between(operation.chip, code_.limbs[operation.out].chip);
      occupy(links_[made.pipeline], made);
    } else if (made.unit == kBufferPort || made.unit == kConvertUnit) {
      made.pipeline = operation.buffer % chip.units[made.unit].size();
      occupy(chip.units[made.unit][made.pipeline], made);
    } else {
      occupy_any(made);
    }
    made.ready = made.start + latency;
    for (Cycle from = made.start, left = transposes; left > 0; --left) {
      Instruction part{from,        transposer.cycles,
                       0,           int32_t(Opcode::kTranspose),
                       made.chip,   kTransposeUnit,
                       0,           0,
                       now_,        -1,
                       {-1, -1, -1}};
      occupy_any(part);
      from = part.ready = part.start + part.cycles;
      made.ready = std::max(made.ready, part.ready);
      record(part);
    }
  }

  int link_between(int from, int to) const {
    if (machine_.has_switch) return to == code_.chips ? from : code_.chips + to;
    return std::abs(from - to) == 1 ? std::min(from, to) : code_.chips - 1;
  }

  // The earliest start and its pipeline; among equals the busiest, which wastes the least.
  static std::pair<Cycle, int> choose(const std::vector<Timeline>& pipelines, Cycle earliest,
                                      Cycle cycles) {
    std::pair<Cycle, int> best{pipelines[0].find(earliest, cycles), 0};
    for (size_t i = 1; i < pipelines.size(); ++i) {
      const Cycle start = pipelines[i].find(earliest, cycles);
      if (start < best.first ||
          (start == best.first && pipelines[i].end() > pipelines[best.second].end())) {
        best = {start, i};
      }
    }
    return best;
  }

  void occupy_any(Instruction& made) {
    std::vector<Timeline>& pipelines = chips_[made.chip].units[made.unit];
    if (pipelines.size() > 1) made.pipeline = choose(pipelines, made.start, made.cycles).second;
    occupy(pipelines.at(made.pipeline), made);
  }

  void occupy(Timeline& pipeline, Instruction& made) const {
    made.start = pipeline.find(made.start, made.cycles);
    // Memory also takes the short limbs of periodic plaintexts.
    pipeline.take(made.start, made.cycles, made.unit == kMemory ? 1 : made.cycles);
  }

  void retire(const Operation& operation, const Instruction& made) {
    Chip& chip = chips_[operation.chip];
    if (operation.opcode == Opcode::kBuffer || operation.opcode == Opcode::kConvert) {
      auto& [written, read] = chip.buffers[operation.buffer];
      Cycle& until = operation.opcode == Opcode::kBuffer ? written : read;
      until = std::max(until, made.start + made.cycles);
    }
    for (int i = 0; i < 3; ++i) {
      const LimbId limb = operation.in[i];
      if (limb == kNoLimb || states_[limb].next_use != now_) continue;
      State& state = states_[limb];
      auto node = chip.held.extract({now_, limb});
      state.used.add(made.start + 1, made.cycles);
      state.next_use = node.value().first = uses_after_[now_][i];
      if (state.next_use != kNever) {
        chip.held.insert(std::move(node));
      } else if (made.unit == kLink || state.in_register != made.out) {
        release(limb);
      }
    }
    if (operation.out == kNoLimb) {
      record(made);
      return;
    }
    hold(operation.out, made);
    if (code_.limbs[operation.out].is_result) store(operation.out);
    if (states_[operation.out].next_use == kNever) {
      chip_of(operation.out).held.erase({kNever, operation.out});
      release(operation.out);
    }
  }

  Free allocate(Chip& chip) {
    while (chip.free.size() <= chip.spare && !chip.held.empty() &&
           chip.held.rbegin()->first > now_) {
      const LimbId victim = chip.held.extract(std::prev(chip.held.end())).value().second;
      if (states_[victim].stored < 0) store(victim);
      release(victim);
    }
    if (chip.free.empty()) throw std::invalid_argument("an instruction needs more registers");
    const Free chosen = chip.free.top();
    chip.free.pop();
    return chosen;
  }

  void hold(LimbId limb, const Instruction& writer) {
    State& state = states_[limb];
    state.in_register = writer.out;
    state.written = state.used = {writer.ready, writer.ready + writer.cycles};
    state.used.add(writer.ready + 1, writer.cycles);
    chip_of(limb).held.insert({state.next_use, limb});
    record(writer);
  }

  void release(LimbId limb) {
    State& state = states_[limb];
    chip_of(limb).free.push({state.used, state.in_register});
    state.in_register = -1;
  }

  void load(LimbId limb) {
    Instruction made = transfer(Opcode::kLoad, limb);
    const auto [used, chosen] = allocate(chip_of(limb));
    const Cycle latency = machine_.units[kMemory].latency;
    made.out = chosen;
    made.start = std::max(states_[limb].stored, used.earliest(made.cycles) - latency);
    occupy_any(made);
    made.ready = made.start + latency;
    hold(limb, made);
  }

  void store(LimbId limb) {
    State& state = states_[limb];
    Instruction made = transfer(Opcode::kStore, limb);
    made.in[0] = state.in_register;
    made.start = state.written.earliest(made.cycles);
    occupy_any(made);
    made.ready = made.start + machine_.units[kMemory].latency;
    state.used.add(made.start + 1, made.cycles);
    state.stored = made.ready + made.cycles;
    record(made);
  }

  Instruction transfer(Opcode opcode, LimbId name) const {
    const Code::Limb& limb = code_.limbs[name];
    const int shift = machine_.loads_short_limbs ? machine_.log_n - limb.log_size : 0;
    const Cycle cycles = (machine_.units[kMemory].cycles + (1 << shift) - 1) >> shift;
    const bool is_due = limb.is_given || (limb.is_result && opcode == Opcode::kStore);
    return {0,         cycles,  0,           int32_t(opcode),
            limb.chip, kMemory, 0,           is_due ? int32_t(limb.role) : kSpilled,
            name,      -1,      {-1, -1, -1}};
  }

  void record(const Instruction& instruction) {
    schedule_.instructions.push_back(instruction);
    const bool writes = instruction.opcode != int32_t(Opcode::kTranspose);
    schedule_.cycles = std::max(schedule_.cycles, instruction.ready + writes * instruction.cycles);
  }

  Chip& chip_of(LimbId limb) { return chips_[code_.limbs[limb].chip]; }

  Schedule& schedule_;
  const Code& code_;
  const Machine& machine_;
  std::vector<State> states_;
  std::vector<std::array<int, 3>> uses_after_;  // Of each operation's operands.
  std::vector<Chip> chips_;
  std::vector<Timeline> links_;
  int now_ = 0;  // The operation that is being issued.
};

}  // namespace

Schedule make_schedule(Code code, const Machine& machine) {
  Schedule schedule{std::move(code), {}};
  schedule.instructions.reserve(schedule.code.operations.size() * 3 / 2);
  Scheduler(schedule, machine).run();
  return schedule;
}

}  // namespace fheaccel::accel
