#include "formats/rank_files/devices.hpp"

#include <algorithm>

#include "lib/base/position_index.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// Whether `value` is a torch.device that was pickled with its type and an index.
bool is_indexed_device(pickle::Value value) {
  return value.is(pickle::Kind::call) && value.module() == "torch" && value.is_named("device") &&
         value.arguments().size() == 2 && value.arguments()[0].is(pickle::Kind::text) &&
         value.arguments()[1].is(pickle::Kind::integer);
}

}  // namespace

void RankDevices::add_location(int rank, std::string_view location) {
  const size_t colon = location.find(':');
  if (colon == std::string_view::npos) return;
  const std::optional<int64_t> index = parse_integer(location.substr(colon + 1));
  if (!index || *index < 0 || *index >= limits::kRanks) return;
  if (type_.empty()) type_ = location.substr(0, colon);
  if (rank >= std::ssize(by_rank_)) by_rank_.resize(rank + 1);
  if (!by_rank_[rank] && location.substr(0, colon) == type_) by_rank_[rank] = index;
}

void RankDevices::find_period(int world_size) {
  if (by_rank_.empty()) return;
  by_rank_.resize(world_size);
  const int64_t count = std::ranges::max(by_rank_).value_or(0) + 1;
  for (int rank = 0; rank < world_size; ++rank) {
    if (by_rank_[rank] && by_rank_[rank] != rank % count) return;
  }
  period_ = count;
}

std::optional<int64_t> RankDevices::index_for(int rank) const {
  if (by_rank_.empty()) return std::nullopt;
  if (period_) return rank % *period_;
  const std::optional<int64_t> own = by_rank_[rank % by_rank_.size()];
  return own ? own : by_rank_[0];
}

std::string RankDevices::describe_assumption(int world_size) const {
  const int64_t old_world_size = std::ssize(by_rank_);
  const bool shows_a_whole_host = period_ && *period_ < old_world_size;
  if (by_rank_.empty() || world_size <= old_world_size || shows_a_whole_host) return "";
  return fmt::format(
      "the files do not show how many {} devices a host has, so rank R gets the device of old rank "
      "R mod {}; if your ranks use others, load with map_location",
      printable(type_), old_world_size);
}

pickle::Value RankDevices::device_for(pickle::Document& document, pickle::Value device,
                                      int rank) const {
  const std::optional<int64_t> index = index_for(rank);
  if (!index || !is_indexed_device(device)) return device;
  const pickle::Value moved = document.copy(device);
  moved.set_part(
      pickle::ObjectPart::arguments,
      document.make(pickle::Kind::tuple, {device.arguments()[0], pickle::integer(*index)}));
  return moved;
}

void RankDevices::move(torch_save::Archive& archive, int rank) const {
  constexpr size_t kLocationInStorageId = 3;
  const std::optional<int64_t> from = index_for(0);
  const std::optional<int64_t> to = index_for(rank);
  if (!from || !to || from == to) return;
  pickle::Document& document = archive.document();
  const std::string old_location = fmt::format("{}:{}", type_, *from);
  const pickle::Value new_location = document.text(fmt::format("{}:{}", type_, *to));

  AddressIndex seen;
  std::vector<pickle::Value> pending{archive.root()};
  while (!pending.empty()) {
    const pickle::Value value = pending.back();
    pending.pop_back();
    if (!value.has_node() || !seen.add(&value.node())) continue;
    if (value.is(pickle::Kind::persistent)) {
      pickle::Value& location =
          value.items()[0].sequence(kLocationInStorageId + 1)[kLocationInStorageId];
      if (location.text() == old_location) location = new_location;
    } else if (is_indexed_device(value)) {
      if (value.arguments()[0].text() == type_ && value.arguments()[1].integer() == *from) {
        value.items() = device_for(document, value, rank).items();
      }
    } else {
      pending.insert(pending.end(), value.items().begin(), value.items().end());
    }
  }
}

}  // namespace shardkit::rank_files
