// The kernels that a program registers. Nothing is read or translated before its first use.
#pragma once

#include <string_view>

#include "runtime/support.h"

namespace vgpu {

struct Module {
  const void* fat_binary;
};

class Kernel {
 public:
  Kernel(const Module* module, std::string symbol) : module_(module), symbol_(std::move(symbol)) {}

  const Code& code(bool counting);
  const Module* module() const { return module_; }
  std::string name() const;  // demangled

 private:
  const Module* module_;
  std::string symbol_;
  const Code* codes_[2] = {};  // without and with counting
};

}  // namespace vgpu
