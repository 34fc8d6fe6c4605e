// The parts of the Python module, and what they share.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "bindings/casters.h"

namespace py = pybind11;

namespace fheaccel {

// As pybind11's gil_scoped_release, which aborts the process if a daemon thread comes back to an
// interpreter that is ending: Python unwinds such a thread. This one stops it there instead.
class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* const state_;
};

using WithoutGil = py::call_guard<GilReleased>;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

void bind_ranks(py::module_& m);
void bind_devices(py::module_& m);
void bind_accel(py::module_& m);
void bind_secrets(py::module_& m);

}  // namespace fheaccel
