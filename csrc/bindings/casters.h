// Python integers as Integer, and 32 bytes as Seed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

#include "runtime/ring.h"

namespace pybind11::detail {

template <>
struct type_caster<fheaccel::Integer> {
  PYBIND11_TYPE_CASTER(fheaccel::Integer, const_name("int"));

  bool load(handle source, bool) {
    if (!isinstance<int_>(source)) return false;
    const object magnitude = source.attr("__abs__")();
    const size_t words = magnitude.attr("bit_length")().cast<size_t>() / 32 + 1;
    const auto data = magnitude.attr("to_bytes")(4 * words, "little").cast<std::string>();
    value.negative = source < int_(0);
    value.magnitude.resize(words);
    std::memcpy(value.magnitude.data(), data.data(), data.size());
    return true;
  }
};

template <>
struct type_caster<fheaccel::Seed> {
  PYBIND11_TYPE_CASTER(fheaccel::Seed, const_name("bytes"));

  bool load(handle source, bool) {
    if (!isinstance<bytes>(source) || len(source) != sizeof value.key) return false;
    std::memcpy(value.key, PyBytes_AsString(source.ptr()), sizeof value.key);
    return true;
  }
};

}  // namespace pybind11::detail
