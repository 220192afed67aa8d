/// Sending typed values among the members of a team.
///
/// A value may be plain bytes (a number, or a struct of numbers), a string, an optional, a vector,
/// a map, a pair, or a struct for which wire_fields() ties the fields. All members run the same
/// build, so nothing is said of types or versions.
#pragma once

#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "lib/base/bytes.hpp"
#include "shardkit/resources.hpp"

namespace shardkit {

inline auto wire_fields(Box& box) { return std::tie(box.offsets, box.sizes); }

inline auto wire_fields(Finding& finding) {
  return std::tie(finding.severity, finding.code, finding.key, finding.file, finding.message,
                  finding.region, finding.bytes);
}

namespace wire {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;

template <class T>
concept Map = requires {
  typename T::mapped_type;
};

template <class T>
concept Pair = requires {
  typename T::second_type;
};

template <class T>
void put(std::string& out, T& value) {
  if constexpr (Plain<std::remove_const_t<T>>) {
    append(out, value);
  } else if constexpr (Optional<T>) {
    append(out, value.has_value());
    if (value) put(out, *value);
  } else if constexpr (std::ranges::range<T>) {
    append(out, value.size());
    for (auto& item : value) put(out, item);
  } else if constexpr (Pair<T>) {
    put(out, value.first);
    put(out, value.second);
  } else {
    std::apply([&](auto&... fields) { (put(out, fields), ...); }, wire_fields(value));
  }
}

/// Reads into `value`, which must be newly default-constructed.
template <class T>
void take(ByteReader& in, T& value) {
  if constexpr (Plain<T>) {
    value = in.take<T>();
  } else if constexpr (Optional<T>) {
    if (in.take<bool>()) take(in, value.emplace());
  } else if constexpr (Map<T>) {
    std::vector<std::pair<typename T::key_type, typename T::mapped_type>> items;
    take(in, items);
    value.insert(std::make_move_iterator(items.begin()), std::make_move_iterator(items.end()));
  } else if constexpr (std::ranges::range<T>) {
    value.resize(in.take<size_t>());
    for (auto& item : value) take(in, item);
  } else if constexpr (Pair<T>) {
    take(in, value.first);
    take(in, value.second);
  } else {
    std::apply([&](auto&... fields) { (take(in, fields), ...); }, wire_fields(value));
  }
}

template <class T>
std::string encode(T& value) {
  std::string message;
  put(message, value);
  return message;
}

template <class T>
T decode(std::string_view message) {
  ByteReader in(message, "a message from another process");
  T value{};
  take(in, value);
  return value;
}

}  // namespace wire

/// Collective. The leader's `receive` gets each member's value in order, its own first.
template <class T, class Receive>
void gather(Team& team, T mine, const Receive& receive) {
  if (team.size() == 1) return receive(mine);
  team.collect(wire::encode(mine),
               [&](std::string_view message) { receive(wire::decode<T>(message)); });
}

/// Collective. Returns the leader's value.
template <class T>
[[nodiscard]] T broadcast(Team& team, T value) {
  if (team.size() == 1) return value;
  return wire::decode<T>(team.broadcast(team.leads() ? wire::encode(value) : std::string()));
}

/// Collective. Returns once the leader has come this far.
inline void wait_for_leader(Team& team) { team.broadcast("ready"); }

/// Collective. The leader waits until every member has come this far.
inline void wait_for_members(Team& team) {
  team.collect("ready", [](std::string_view /*message*/) {});
}

}  // namespace shardkit
