#include "runtime/key_switch.h"

#include "runtime/basis_change.h"

namespace fheaccel {
namespace {

std::vector<Pair> key_products(const std::vector<Poly>& raised, const std::vector<KeyUse>& uses) {
  std::vector<Sum> sums;
  for (const KeyUse& use : uses) {
    for (int half : {0, 1}) {
      Sum& sum = sums.emplace_back(use.addends[half]);
      for (size_t d = 0; d < raised.size(); ++d) {
        sum.push_back({raised[d], use.key.at(d)[half], {}, use.galois});
      }
    }
  }
  const std::vector<Poly> halves = sum_products(raised.at(0).ring(), raised[0].basis(), sums);
  std::vector<Pair> pairs;
  for (size_t i = 0; i < halves.size(); i += 2) pairs.push_back({halves[i], halves[i + 1]});
  return pairs;
}

}  // namespace

std::vector<Pair> switch_keys(const Poly& lifted, const std::vector<Basis>& digits,
                              const Basis& extended, const std::vector<KeyUse>& uses) {
  return key_products(mod_up(lifted, digits, extended), uses);
}

}  // namespace fheaccel
