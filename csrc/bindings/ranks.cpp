// Links, teams, and the operations that use them.
#include "bindings/bindings.h"
#include "runtime/basis_change.h"
#include "runtime/key_switch.h"

using namespace py::literals;

namespace fheaccel {
namespace {

// A link between host memories whose transport is a Python function, which takes lists of
// (peer, array) and returns a function that waits.
class HostCommunicator final : public Communicator {
 public:
  using Start = std::function<Wait(py::list, py::list)>;

  HostCommunicator(int rank, int size, Start start)
      : Communicator(rank, size), start_(std::move(start)) {}

  Wait start(std::vector<Message> sends, std::vector<Message> receives) override {
    const py::gil_scoped_acquire gil;
    return start_(arrays(sends), arrays(receives));
  }

 private:
  static py::list arrays(const std::vector<Message>& messages) {
    using Owner = std::shared_ptr<Word>;
    py::list list;
    for (const auto& [peer, words, count] : messages) {
      const py::capsule owner(new Owner(words), [](void* p) { delete static_cast<Owner*>(p); });
      list.append(py::make_tuple(peer, py::array_t<Word>(count, words.get(), owner)));
    }
    return list;
  }

  Start start_;
};

void bind_links(py::module_& m) {
  py::enum_<Collective>(m, "Collective")
      .value("broadcast", Collective::kBroadcast)
      .value("ring", Collective::kRing)
      .value("aggregate", Collective::kAggregate)
      .value("move", Collective::kMove);
  py::class_<Traffic>(m, "Traffic")
      .def_readonly("calls", &Traffic::calls)
      .def_readonly("polynomials", &Traffic::polynomials)
      .def_readonly("bytes", &Traffic::bytes);
  py::class_<Communicator, std::shared_ptr<Communicator>>(m, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("size", &Communicator::size)
      .def_readwrite("traffic", &Communicator::traffic);
  py::class_<HostCommunicator, Communicator, std::shared_ptr<HostCommunicator>>(m,
                                                                                "HostCommunicator")
      .def(py::init<int, int, HostCommunicator::Start>());
  py::class_<TraceCommunicator, Communicator, std::shared_ptr<TraceCommunicator>>(
      m, "TraceCommunicator")
      .def(py::init<int, int>());
  py::class_<Team>(m, "Team")
      .def(py::init<>())
      .def(py::init<std::shared_ptr<Communicator>, std::vector<int>>());
  py::class_<Move>(m, "Move").def(py::init<Poly, Basis, std::vector<int>, std::vector<int>>());
  m.def("redistribute", redistribute, WithoutGil());
}

void bind_basis_changes(py::module_& m) {
  py::class_<Spread>(m, "Spread").def(py::init([](Team team, bool by_ring, Basis shared) {
    return Spread{team, by_ring ? Route::kRing : Route::kBroadcast, shared};
  }));
  m.def(
      "mod_up",
      [](const std::vector<Poly>& polys, const std::vector<Basis>& digits, const Basis& basis,
         const Spread& spread) { return mod_up(polys, digits, basis, spread); },
      "polys"_a, "digits"_a, "basis"_a, "spread"_a = Spread{}, WithoutGil());
  m.def(
      "split_limbs",
      [](const std::vector<Poly>& polys, const std::vector<Basis>& digits, int bits,
         const Basis& basis) { return split_limbs(polys, digits, bits, basis); },
      WithoutGil());
  m.def("mod_switch", mod_switch, "polys"_a, "source"_a, "target"_a, "spread"_a = Spread{},
        "factor"_a = 1, WithoutGil());
}

void bind_dataflows(py::module_& m) {
  py::class_<KeyUse>(m, "KeyUse")
      .def(py::init([](const std::vector<std::pair<Poly, Poly>>& digits, Word galois, size_t sum) {
        KeyUse use{{}, galois, sum};
        for (const auto& [b, a] : digits) use.key.push_back({b, a});
        return use;
      }));
  py::class_<KeySwitch>(m, "KeySwitch")
      .def(py::init<std::vector<Poly>, std::vector<std::vector<KeyUse>>, std::vector<Basis>, Basis,
                    Basis, std::function<std::vector<Sum>()>, std::optional<Basis>, int>(),
           "operands"_a, "uses"_a, "digits"_a, "basis"_a, "special"_a, "addends"_a, "target"_a,
           "base_bits"_a = 0);
  m.def("broadcast", broadcast, WithoutGil());
  m.def("ring", ring, WithoutGil());
  m.def("input_broadcast", input_broadcast, WithoutGil());
  m.def("output_aggregation", output_aggregation, WithoutGil());
}

}  // namespace

void bind_ranks(py::module_& m) {
  bind_links(m);
  bind_basis_changes(m);
  bind_dataflows(m);
}

}  // namespace fheaccel
