// The parts of the Python module, and what they share.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/casters.h"

namespace py = pybind11;

namespace fheaccel {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_ranks(py::module_& m);
void bind_devices(py::module_& m);
void bind_accel(py::module_& m);

}  // namespace fheaccel
