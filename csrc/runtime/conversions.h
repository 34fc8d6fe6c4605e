// Batches of base conversions. A target needs every source limb, so this is where ranks meet.
#pragma once

#include "runtime/team.h"

namespace fheaccel {

enum class Route { kBroadcast, kRing };

// Where the sources of a conversion are, and how they reach the other members.
struct Spread {
  Team team;
  Route route = Route::kBroadcast;
  Basis shared;  // Every member holds these primes' limbs, so they need not travel.
};

using Meanwhile = std::function<void()>;

Word product_mod(const Ring& ring, const Basis& basis, Word q);

// With D the product of the source primes q[s] and y[s] = x * (D / q[s])^-1 mod q[s], the centred
// x mod D is the sum of y[s] * D / q[s], less D times the rounded sum of y[s] / q[s]. It is the
// coefficients y[s] that travel, so no inverse NTT is done twice.
class Conversions {
 public:
  explicit Conversions(RingPtr ring) : ring_(std::move(ring)) {}

  // Starts a conversion of x, times the product of `multiplier`, modulo `sources`.
  void add(const Poly& x, const Basis& sources, const Basis& multiplier);
  // The target receives `factor` times the latest conversion.
  void add_target(const Conversion::Target& target, Word factor);
  // The target receives that digit of the latest conversion, whose source is one prime.
  void add_target(const Conversion::Target& target, Digit digit);

  // `meanwhile` is other work, done while the first limbs travel. `polys` is only counted.
  void run(const Spread& spread, size_t polys, const Meanwhile& meanwhile);

 private:
  struct Source {
    size_t conversion, position;
    Transform inverse;  // Without an input where another member holds the limb.
  };
  using Sources = std::vector<Source*>;
  // The sources of some conversions.
  struct Load {
    Sources own, shared;
    std::vector<Parcel> parcels;  // One for each member, or none if nothing travels.
  };

  void broadcast(const Spread& spread, size_t polys, const Meanwhile& meanwhile);
  void go_round(const Spread& spread, size_t polys, Meanwhile meanwhile);

  Load make_room(const Spread& spread, size_t first, size_t last);
  void place(Source& source, std::shared_ptr<Word> limb);
  void inverse_ntt(const Sources& sources) const;
  void convert(const std::vector<Conversion>& conversions) const;

  RingPtr ring_;
  std::vector<Conversion> conversions_;
  std::vector<std::vector<Source>> sources_;
  std::vector<std::shared_ptr<Word>> scratch_;
};

}  // namespace fheaccel
