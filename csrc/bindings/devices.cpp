#include "bindings/bindings.h"

namespace fheaccel {

void bind_devices(py::module_& m) {
  py::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const DeviceFailure& failure) {
      py::set_error(py::module_::import("fheaccel.core.errors").attr("DeviceError"),
                    failure.what());
    }
  });
  py::class_<CudaDevice>(m, "CudaDevice")
      .def_readonly("name", &CudaDevice::name)
      .def_readonly("free_bytes", &CudaDevice::free_bytes)
      .def_readonly("total_bytes", &CudaDevice::total_bytes)
      .def_readonly("problem", &CudaDevice::problem);
  py::class_<CudaStatus>(m, "CudaStatus")
      .def_readonly("built", &CudaStatus::built)
      .def_readonly("devices", &CudaStatus::devices)
      .def_readonly("problem", &CudaStatus::problem);
  m.def("cuda_status", cuda_status);
  m.def("cpu_instruction_sets", cpu_instruction_sets);
}

}  // namespace fheaccel
