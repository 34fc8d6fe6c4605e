#include <pybind11/complex.h>

#include "bindings/bindings.h"
#include "kernels/chips/chips.h"
#include "runtime/arithmetic.h"
#include "runtime/encoding.h"
#include "runtime/interrupt.h"
#include "runtime/sampling.h"

using namespace py::literals;

namespace fheaccel {
namespace {

// The logarithm of the length of the array's rows.
int log_length(const py::array& array, int dimensions, int least, int most) {
  for (int log = least; log <= most && array.ndim() == dimensions; ++log) {
    if (array.shape(dimensions - 1) == py::ssize_t{1} << log) return log;
  }
  throw std::invalid_argument("an array has the wrong shape");
}

RingPtr cpu_ring(int log_n, std::vector<Word> primes, int threads, const std::string& set,
                 const std::string& kernels) {
  const GilReleased released;
  return std::make_shared<Ring>(RingShape{log_n, primes}, [&](auto& shape) {
    return chips::on_cpu(shape, threads, set, kernels);
  });
}

RingPtr cuda_ring(int log_n, std::vector<Word> primes, int device, const std::string& kernels) {
  const GilReleased released;
  return std::make_shared<Ring>(RingShape{log_n, primes}, [&](auto& shape) {
    return chips::on_cuda(shape, device, kernels);
  });
}

// A ring for each variant of the kernels.
std::vector<RingPtr> cuda_variants(int log_n, std::vector<Word> primes, int device) {
  const GilReleased released;
  std::vector<RingPtr> rings;
  for (int variant = 0; variant < kVariants; ++variant) {
    rings.push_back(std::make_shared<Ring>(RingShape{log_n, primes}, [&](auto& shape) {
      return make_cuda_backend(shape, device, variant);
    }));
  }
  return rings;
}

void bind_ring(py::module_& m) {
  m.def("kernel_sets", chips::kernel_sets);
  m.def("shed_memory", Pool::shed_all, WithoutGil());
  py::class_<Ring::Fence>(m, "Fence")
      .def(
          "has_passed", [](const Ring::Fence& fence) { return fence.has_passed(); }, WithoutGil())
      .def("wait", &Ring::Fence::wait, WithoutGil());
  py::enum_<Lifetime>(m, "Lifetime")
      .value("constant", Lifetime::kConstant)
      .value("passing", Lifetime::kPassing);
  py::class_<Ring, RingPtr>(m, "Ring")
      .def_static("cpu", cpu_ring, "log_n"_a, "primes"_a, "threads"_a, "instruction_set"_a,
                  "kernels"_a = chips::kDefaultKernels)
      .def_static("cuda", cuda_ring, "log_n"_a, "primes"_a, "device"_a,
                  "kernels"_a = chips::kDefaultKernels)
      .def_static("cuda_variants", cuda_variants, "log_n"_a, "primes"_a, "device"_a)
      .def_property_readonly("log_n", &Ring::log_n)
      .def_property_readonly("primes", &Ring::primes)
      .def_property_readonly("device", &Ring::device)
      .def_property_readonly("description", &Ring::description)
      .def_property_readonly("reserved_bytes",
                             py::cpp_function(&Ring::reserved_bytes, WithoutGil()))
      .def(
          "chip_launches",
          [](const Ring& ring) { return chips::launch_counts(*ring.kernels().backend); },
          WithoutGil())
      .def_property_readonly("vault", py::cpp_function(&Ring::vault, WithoutGil()))
      .def("fence", &Ring::fence, WithoutGil())
      .def("synchronize", &Ring::synchronize, WithoutGil());

  py::class_<Poly>(m, "Poly")
      .def(py::init([](RingPtr ring) { return Poly(ring, ring->log_n()); }))
      .def(py::init([](RingPtr ring, const Basis& basis, const Array<Word>& words) {
        const int log_size = log_length(words, 2, kMinLogSize, ring->log_n());
        if (size_t(words.shape(0)) != basis.size()) throw py::value_error("one row for each prime");
        const GilReleased released;
        return Poly::upload(ring, log_size, basis, words.data());
      }))
      .def_property_readonly("ring", &Poly::ring)
      .def_property_readonly("basis", &Poly::basis)
      .def_property_readonly("size", &Poly::size)
      .def("select", &Poly::select)
      .def("to", &Poly::to, WithoutGil())
      .def("overwrite", &Poly::overwrite, WithoutGil())
      .def("residues", [](const Poly& poly) {
        Array<Word> words({poly.basis().size(), poly.size()});
        Word* data = words.mutable_data();
        {
          const GilReleased released;
          poly.download(data);
        }
        return words;
      });
}

void bind_arithmetic(py::module_& m) {
  py::class_<Term>(m, "Term")
      .def(py::init([](std::optional<Poly> x, Poly y, Word galois) {
             return Term{std::move(x), std::move(y), {}, galois};
           }),
           "x"_a, "y"_a, "galois"_a = 1)
      .def(py::init([](std::optional<Poly> x, Integer y, Word galois) {
             return Term{std::move(x), std::nullopt, std::move(y), galois};
           }),
           "x"_a, "y"_a = 1, "galois"_a = 1);
  m.def("ntt", ntt, WithoutGil());
  m.def("inverse_ntt", inverse_ntt, WithoutGil());
  m.def("sum_products", sum_products, "ring"_a, "basis"_a, "sums"_a, "factor"_a = 1, WithoutGil());
  m.def("sample_uniform", sample_uniform, "ring"_a, "basis"_a, "seed"_a, "stream"_a,
        "lifetime"_a = Lifetime::kConstant, WithoutGil());
  m.def("overwrite_uniform", overwrite_uniform, WithoutGil());
  m.def("chacha20_block", [](const Seed& seed, Word counter, std::array<Word, 3> nonce) {
    Word block[16];
    chacha20_block(seed, counter, {{nonce[0], nonce[1], nonce[2]}}, block);
    return py::bytes(reinterpret_cast<const char*>(block), sizeof block);
  });
}

void bind_encoding(py::module_& m) {
  m.def("roots_of_unity", [] { return Array<Complex>(kRootOrder, roots_of_unity().data()); });
  m.def("from_coefficients", [](RingPtr ring, const Basis& basis, const Array<double>& rows) {
    const int log_degree = log_length(rows, 2, 0, ring->log_n());
    const GilReleased released;
    return from_coefficients(ring, basis, rows.data(), rows.shape(0), log_degree);
  });
  m.def(
      "encode",
      [](RingPtr ring, const Basis& basis, const Array<Complex>& rows, double scale,
         Lifetime lifetime) {
        const int log_slots = log_length(rows, 2, 0, ring->log_n() - 1);
        const GilReleased released;
        return encode(ring, basis, rows.data(), rows.shape(0), log_slots, scale, lifetime);
      },
      "ring"_a, "basis"_a, "rows"_a, "scale"_a, "lifetime"_a = Lifetime::kConstant);
  m.def("coefficients_to_slots", [](const Array<double>& coefficients) {
    const int log_slots = log_length(coefficients, 1, 1, kMaxLogSize) - 1;
    Array<Complex> slots(py::ssize_t{1} << log_slots);
    coefficients_to_slots(coefficients.data(), log_slots, slots.mutable_data());
    return slots;
  });
}

}  // namespace
}  // namespace fheaccel

PYBIND11_MODULE(_native, m) {
  fheaccel::interrupt_handler = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  fheaccel::bind_ring(m);
  fheaccel::bind_ranks(m);
  fheaccel::bind_devices(m);
  fheaccel::bind_arithmetic(m);
  fheaccel::bind_encoding(m);
  fheaccel::bind_accel(m);
  fheaccel::bind_secrets(m);
}
