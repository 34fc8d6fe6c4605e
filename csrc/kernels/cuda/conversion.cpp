#include "kernels/cuda/conversion.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

namespace fheaccel::cuda {
namespace {

#ifdef FHEACCEL_CUTLASS
constexpr bool kHasTensorKernel = true;
#else
constexpr bool kHasTensorKernel = false;
#endif

// From about this many sources times targets on, the tensor cores have the lower H100 estimate.
constexpr size_t kCountedLeastEntries = 40;

size_t most_sources(const std::vector<Conversion>& conversions) {
  size_t most = 0;
  for (const Conversion& conversion : conversions) most = std::max(most, conversion.sources.size());
  return most;
}

int steps_for(size_t sources) { return sources / kStepSources + 1; }

void set_entry(TensorTile& tile, int place, int target, Word entry, Word q) {
  const int column = target % 4 * 2 + target / 4;
  Word(&words)[4] = tile.words[place / 4][4 * column + place % 4];
  for (int j = 0; j < 4; ++j, entry = multiply_mod(entry, 256, q)) {
    for (int b = 0; b < 4; ++b) words[b] |= (entry >> 8 * b & 0xff) << 8 * j;
  }
}

}  // namespace

Converter::Converter(int device, const std::vector<Modulus>& moduli, Timer timer)
    : device_(device), moduli_(moduli), timer_(std::move(timer)) {}

Converter::Choice Converter::requested_choice() {
  const char* setting = std::getenv("FHEACCEL_CONVERSION");
  const std::string name = setting && *setting ? setting : "timed";
  if (name == "timed") return Choice::kTimed;
  if (name == "counted") return Choice::kCounted;
  if (name == "plain") return Choice::kPlain;
  if (name != "tensor") {
    throw DeviceFailure("FHEACCEL_CONVERSION is '" + name +
                        "'; use timed, counted, plain or tensor");
  }
  if (kHasTensorKernel) return Choice::kTensor;
  throw DeviceFailure(
      "FHEACCEL_CONVERSION is 'tensor', but the build had no CUTLASS; "
      "pip install nvidia-cutlass and reinstall");
}

void Converter::add(Launches& launches, int log_size,
                    const std::vector<Conversion>& conversions) const {
  if (has_digits(conversions)) {
    add_digits(launches, log_size, conversions);
  } else if (prefers_tensor_cores(log_size, conversions)) {
    add_tensor(launches, log_size, conversions);
  } else {
    add_plain(launches, log_size, conversions);
  }
}

bool Converter::prefers_tensor_cores(int log_size,
                                     const std::vector<Conversion>& conversions) const {
  const size_t sources = most_sources(conversions);
  if (!kHasTensorKernel || sources == 0 || steps_for(sources) > kMaxSteps) return false;
  size_t targets = 0;
  for (const Conversion& conversion : conversions) targets += conversion.targets.size();
  if (choice_ == Choice::kCounted) {
    return sources * targets >= kCountedLeastEntries * conversions.size();
  }
  if (choice_ != Choice::kTimed) return choice_ == Choice::kTensor;

  // The first call of each shape is the trial: no output overlaps an input, so it may be repeated.
  int log_targets = 0;
  while (targets >>= 1) ++log_targets;
  static std::mutex mutex;
  static std::map<std::tuple<int, int, size_t, int>, bool> winners;
  const std::tuple shape{device_, log_size, sources, log_targets};
  std::unique_lock lock(mutex);
  if (const auto known = winners.find(shape); known != winners.end()) return known->second;
  lock.unlock();  // A trial waits for the stream, and that perhaps for another thread's rank.
  Launches plain, tensor;
  add_plain(plain, log_size, conversions);
  add_tensor(tensor, log_size, conversions);
  const bool tensor_wins = timer_(tensor) < timer_(plain);
  lock.lock();
  return winners[shape] = tensor_wins;
}

void Converter::add_digits(Launches& launches, int log_size,
                           const std::vector<Conversion>& conversions) const {
  std::vector<DigitJob> jobs;
  for (const auto& [sources, targets, matrix, digits] : conversions) {
    for (size_t t = 0; t < targets.size(); ++t) {
      const Word q = moduli_[targets[t].prime].q;
      jobs.push_back({sources[0].limb,
                      targets[t].out,
                      digits[t],
                      digit_offset(q),
                      0 - q,
                      {1, shoup_companion(1, q)}});
    }
  }
  launches.add([log_size, jobs = launches.place(jobs)](cudaStream_t stream, std::byte* base) {
    launch_digits(stream, log_size, jobs(base));
  });
}

void Converter::add_plain(Launches& launches, int log_size,
                          const std::vector<Conversion>& conversions) const {
  std::vector<ConversionGroup> groups;
  std::vector<ConversionColumn> columns;
  for (const auto& [sources, targets, matrix, digits] : conversions) {
    for (size_t t = 0; t < targets.size(); ++t) {
      if (t % kGroupTargets == 0) {
        groups.push_back({{}, static_cast<int>(columns.size()), static_cast<int>(sources.size())});
        for (const auto& [limb, weight] : sources) columns.push_back({{}, limb, weight});
        columns.emplace_back();
      }
      const Modulus& m = moduli_[targets[t].prime];
      groups.back().targets[t % kGroupTargets] = {targets[t].out, m};
      for (size_t s = 0; s <= sources.size(); ++s) {
        columns[groups.back().first_column + s].entries[t % kGroupTargets] =
            to_montgomery(matrix[t * (sources.size() + 1) + s], m.q);
      }
    }
  }
  launches.add([log_size, groups = launches.place(groups), columns = launches.place(columns)](
                   cudaStream_t stream, std::byte* base) {
    launch_conversions(stream, log_size, groups(base), columns(base));
  });
}

void Converter::add_tensor(Launches& launches, int log_size,
                           const std::vector<Conversion>& conversions) const {
  const int steps = steps_for(most_sources(conversions)), places = steps * kStepSources;
  std::vector<TensorJob> jobs;
  std::vector<TensorSource> sources;
  std::vector<TensorTarget> targets;
  std::vector<TensorTile> tiles;
  for (const Conversion& conversion : conversions) {
    const int count = conversion.sources.size(), first_group = targets.size() / kGroupTargets;
    const int groups = (conversion.targets.size() + kGroupTargets - 1) / kGroupTargets;
    jobs.push_back({first_group, groups});
    for (const auto& [limb, weight] : conversion.sources) sources.push_back({limb, weight});
    sources.resize(jobs.size() * places);
    tiles.resize((first_group + groups) * steps);
    const Word* entry = conversion.matrix.data();
    for (const Conversion::Target& target : conversion.targets) {
      const Modulus& m = moduli_[target.prime];
      TensorTile* group = &tiles[targets.size() / kGroupTargets * steps];
      for (int s = 0; s <= count; ++s) {
        const int place = s < count ? s : places - 1;
        set_entry(group[place / kStepSources], place % kStepSources, targets.size() % kGroupTargets,
                  to_montgomery(*entry++, m.q), m.q);
      }
      targets.push_back({target.out, m.q, m.minus_inverse});
    }
    targets.resize((first_group + groups) * kGroupTargets);
  }
  if constexpr (kHasTensorKernel) {
    launches.add([log_size, steps, jobs = launches.place(jobs), sources = launches.place(sources),
                  targets = launches.place(targets),
                  tiles = launches.place(tiles)](cudaStream_t stream, std::byte* base) {
      launch_tensor_conversions(stream, log_size, steps,
                                {jobs(base), sources(base), targets(base), tiles(base)});
    });
  }
}

}  // namespace fheaccel::cuda
