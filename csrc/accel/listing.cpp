#include <algorithm>
#include <sstream>

#include "accel/scheduler.h"
#include "runtime/interrupt.h"

namespace fheaccel::accel {
namespace {

constexpr const char* kOpcodeNames[] = {"load", "store", "gen", "ntt", "intt", "aut", "trn",
                                        "add",  "sub",   "mul", "mac", "bcw",  "bcr", "send"};
constexpr const char* kUnitNames[] = {"ntt",      "automorphism", "transpose", "multiply", "add",
                                      "generate", "convert",      "buffer",    "memory",   "link"};

void write_operands(std::ostream& text, const Code& code, const Instruction& instruction) {
  const Operation& operation = code.operations[instruction.operation];
  const auto operand = [&](int i) {
    if (operation.in[i] == kNoLimb) {
      text << " #" << (i == 0 ? 0 : operation.constant);
      return;
    }
    text << " r" << instruction.in[i];
    const int prime = code.limbs[operation.in[i]].prime;
    if (prime != operation.prime) text << "%q" << prime;
  };
  if (operation.opcode == Opcode::kBuffer) {
    text << " b" << operation.buffer << '.' << operation.constant;
    operand(0);
    return;
  }
  text << " r" << instruction.out;
  switch (operation.opcode) {
    case Opcode::kGenerate:
      text << " m" << operation.seeded;
      break;
    case Opcode::kConvert:
      text << " b" << operation.buffer;
      for (Word factor : code.factors[operation.constant]) text << " #" << factor;
      break;
    case Opcode::kSend:
      text << '@' << code.limbs[operation.out].chip;
      [[fallthrough]];
    case Opcode::kNtt:
      operand(0);
      break;
    default:
      for (int i = 0; i < (operation.opcode == Opcode::kAccumulate ? 3 : 2); ++i) operand(i);
  }
  text << " q" << operation.prime;
}

}  // namespace

std::string listing(const Schedule& schedule, int chip) {
  std::vector<const Instruction*> own;
  for (const Instruction& instruction : schedule.instructions) {
    if (instruction.chip == chip) own.push_back(&instruction);
  }
  std::stable_sort(own.begin(), own.end(), [](auto* a, auto* b) { return a->start < b->start; });
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // Or without memory it would quietly stop short.
  text << "primes";
  for (Word prime : schedule.code.primes) text << ' ' << prime;
  text << '\n';
  size_t lines = 0;
  for (const Instruction* each : own) {
    check_interrupt(lines++);
    text << each->start << ' ' << each->cycles << ' ' << each->ready << ' '
         << kUnitNames[each->unit] << '.' << each->pipeline << ' ' << kOpcodeNames[each->opcode];
    switch (Opcode(each->opcode)) {
      case Opcode::kLoad:
        text << " r" << each->out << " m" << each->operation;
        break;
      case Opcode::kStore:
        text << " m" << each->operation << " r" << each->in[0];
        break;
      case Opcode::kTranspose:
        break;
      default:
        write_operands(text, schedule.code, *each);
    }
    text << '\n';
  }
  return text.str();
}

}  // namespace fheaccel::accel
