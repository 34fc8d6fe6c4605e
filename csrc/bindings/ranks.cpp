#include "bindings/bindings.h"
#include "runtime/communicator.h"

namespace fheaccel {

void bind_ranks(py::module_& m) {
  py::class_<Traffic>(m, "Traffic")
      .def_readonly("calls", &Traffic::calls)
      .def_readonly("polynomials", &Traffic::polynomials)
      .def_readonly("bytes", &Traffic::bytes);
  py::class_<Communicator, std::shared_ptr<Communicator>>(m, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("size", &Communicator::size)
      .def_readwrite("traffic", &Communicator::traffic);
}

}  // namespace fheaccel
