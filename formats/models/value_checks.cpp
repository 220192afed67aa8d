#include "formats/models/value_checks.hpp"

#include <array>

#include "lib/numeric/dtype.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/tiling.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {
namespace {

StateDict state_dict_of_only(const StateDict& state_dict, std::span<const Entry* const> entries) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict);
  for (const Entry* entry : entries) builder.add_entry(*entry);
  return std::move(builder).finish();
}

/// Reads one entry, a band at a time.
class BandReader {
 public:
  BandReader(const StateDict& state_dict, const Entry& entry, const Runtime& runtime)
      : alone_(state_dict_of_only(state_dict, std::array{&entry})),
        source_(alone_, runtime),
        reader_(source_) {}

  /// Whether `accepts` holds for every band. It is not called again once it has said no.
  bool all_bands(const std::function<bool(BoxView)>& accepts) const {
    const Entry& entry = alone_.entries()[0];
    const int64_t elements = source_.budget().band_bytes / 8 / element_bytes(entry.dtype);
    bool accepted = true;
    for_each_band(whole_box(entry.shape), elements, entry.boxes(), [&](const Box& band) {
      source_.runtime().check_cancelled();
      accepted = accepted && accepts(band);
    });
    return accepted;
  }

  const std::string& read(BoxView band) {
    const Entry& entry = alone_.entries()[0];
    bytes_.resize(entry.box_bytes(band));
    reader_.known_crcs().clear();
    reader_.read(entry, band, bytes_.data());
    return bytes_;
  }

  /// Checks the CRCs. After all bands have been read, this reads only the bytes that they left out.
  void verify() {
    reader_.finish();
    verify_rest(source_);
  }

 private:
  StateDict alone_;
  Source source_;
  BoxReader reader_;
  std::string bytes_;
};

/// Each member of a team answers these questions for itself.
Runtime without_team(const Runtime& runtime) {
  Runtime alone = runtime;
  alone.team = &solo_team();
  return alone;
}

bool share_their_chunks(const StateDict& state_dict, const Entry& a, const Entry& b) {
  if (a.chunks().size() != b.chunks().size()) return false;
  for (size_t i = 0; i < a.chunks().size(); ++i) {
    const Chunk& first = a.chunks()[i];
    const Chunk& second = b.chunks()[i];
    const bool have_same_view =
        first.view == second.view || (first.view != kNone && second.view != kNone &&
                                      state_dict.own_view(first) == state_dict.own_view(second));
    if (first.record != second.record || !have_same_view || !same_box(a.boxes()[i], b.boxes()[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool have_same_bits(const StateDict& state_dict, const Entry& a, const Entry& b,
                    const Runtime& runtime) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (share_their_chunks(state_dict, a, b)) return true;
  const Runtime alone = without_team(runtime);
  BandReader first(state_dict, a, alone);
  BandReader second(state_dict, b, alone);
  return first.all_bands([&](BoxView band) { return first.read(band) == second.read(band); });
}

void require_undamaged(const StateDict& state_dict, std::span<const Entry* const> entries,
                       const Runtime& runtime) {
  const StateDict some = state_dict_of_only(state_dict, entries);
  const Runtime alone = without_team(runtime);
  Source source(some, alone);
  verify_rest(source);
}

bool is_all_zeros(const StateDict& state_dict, const Entry& entry, const Runtime& runtime) {
  const Runtime alone = without_team(runtime);
  BandReader reader(state_dict, entry, alone);
  const bool is_zero = reader.all_bands(
      [&](BoxView band) { return reader.read(band).find_first_not_of('\0') == std::string::npos; });
  reader.verify();
  return is_zero;
}

}  // namespace shardkit::models
