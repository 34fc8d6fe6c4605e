// Traces, records and schedules.
#include "accel/routing.h"
#include "accel/scheduler.h"
#include "bindings/bindings.h"
#include "runtime/encoding.h"
#include "runtime/record.h"

using namespace py::literals;

namespace fheaccel {
namespace {

void bind_records(py::module_& m) {
  m.def("trace_ring", [](int log_n, std::vector<Word> primes) {
    return std::make_shared<Ring>(RingShape{log_n, std::move(primes)});
  });
  m.def("given", Poly::given);
  m.def("as_key", [](const Poly& body, const Poly& seeded) {
    return std::pair(body.as(Role::kKey), seeded.as(Role::kSeededKey));
  });
  m.def("trace_encode", [](RingPtr ring, const Basis& basis, size_t count, int log_slots) {
    if (ring->computes()) throw py::value_error("only a trace encodes without values");
    return encode(ring, basis, nullptr, count, log_slots, 1, Lifetime::kConstant);
  });

  PYBIND11_NUMPY_DTYPE(Kernel, kind, step, log_size, limbs, terms, multiplications, additions,
                       automorphisms, matrix_terms, encoded, converted, sources, received, peers,
                       key_limbs, fresh_key_limbs, new_key_limbs, plaintext_limbs,
                       fresh_plaintext_limbs, new_plaintext_limbs, words_read, plaintext_words,
                       start, seconds);
  py::class_<Record>(m, "Record")
      .def(py::init<RingPtr, bool>(), py::arg("ring").none(false), "with_tape"_a = false)
      .def("resume", &Record::resume)
      .def("pause", &Record::pause)
      .def("begin_step", &Record::begin_step)
      .def("names", &Record::names)
      .def("add_result", &Record::add_result)
      .def("kernels", [](Record& record) {
        const std::vector<Kernel>* kernels;
        {
          const GilReleased released;
          kernels = &record.kernels();
        }
        return py::array_t<Kernel>(kernels->size(), kernels->data());
      });
}

void bind_schedules(py::module_& m) {
  using namespace accel;
  py::class_<Machine::Pipelines>(m, "Pipelines")
      .def(py::init<int, Cycle, Cycle, int>(), "count"_a = 0, "cycles"_a = 0, "latency"_a = 1,
           "transposes"_a = 0);
  py::class_<Machine>(m, "Machine")
      .def(py::init<decltype(Machine::units), bool, int, int, int, int, bool, bool, bool, bool>(),
           "units"_a, "accumulates"_a, "converter_inputs"_a, "converter_buffers"_a, "registers"_a,
           "log_n"_a, "loads_short_limbs"_a, "has_switch"_a, "is_closed_ring"_a, "is_warm"_a);

  PYBIND11_NUMPY_DTYPE(Instruction, start, cycles, ready, opcode, chip, unit, pipeline, role,
                       operation, out, in);
  py::class_<Schedule>(m, "Schedule")
      .def(py::init([](const std::vector<const Record*>& records, const Machine& machine) {
        const GilReleased released;
        std::vector<const Tape*> tapes;
        for (const Record* record : records) tapes.push_back(&record->tape());
        return make_schedule(make_code(tapes, machine), machine);
      }))
      .def_readonly("cycles", &Schedule::cycles)
      .def_property_readonly("instructions",
                             [](const py::object& self) {
                               const auto& all = self.cast<const Schedule&>().instructions;
                               return py::array_t<Instruction>(all.size(), all.data(), self);
                             })
      .def("address", [](const Schedule& schedule, int chip,
                         LimbId name) { return schedule.code.names.at(chip).at(name); })
      .def("listing", listing, WithoutGil());
}

}  // namespace

void bind_accel(py::module_& m) {
  bind_records(m);
  bind_schedules(m);
}

}  // namespace fheaccel
