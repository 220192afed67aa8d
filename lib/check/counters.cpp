#include "lib/check/counters.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/box_reader.hpp"

namespace shardkit {
namespace {

/// Whose steps a key such as "optim.state.fc.weight.step" counts.
struct StepKey {
  std::string_view optimizer;
  /// A layer's weight and bias get their gradients together, so they count as one.
  std::string_view layer;
};

std::optional<StepKey> parse_step_key(std::string_view key) {
  constexpr std::string_view kStep = ".step";
  if (!key.ends_with(kStep)) return std::nullopt;
  key.remove_suffix(kStep.size());
  const size_t state = key.find(".state.");
  const size_t end = state != key.npos ? state : key.find('.');
  if (end == key.npos) return std::nullopt;
  StepKey parsed{.optimizer = key.substr(0, end), .layer = key};
  if (key.ends_with(".weight") || key.ends_with(".bias")) {
    parsed.layer = key.substr(0, key.rfind('.'));
  }
  return parsed;
}

/// The copies whose values can tell something, in the order of their files.
std::vector<ChunkRef> list_counters(const StateDict& stored) {
  const bool has_ranks = stored.world_size().value_or(1) > 1;
  std::vector<ChunkRef> copies;
  for (const Entry& entry : stored.entries()) {
    if (entry.agreement != Agreement::counter || entry.unusable()) continue;
    if (entry.replicas().empty() && !(has_ranks && parse_step_key(entry.key))) continue;
    for_each_copy(entry, [&](ChunkRef copy) {
      if (stored.can_read(copy.chunk().record)) copies.push_back(copy);
    });
  }
  const auto place = [&](ChunkRef copy) {
    const Record& record = stored.record(copy.chunk().record);
    return std::pair(record.file, record.stored.offset);
  };
  std::ranges::stable_sort(copies, {}, place);
  if (!copies.empty() && place(copies.front()).first == place(copies.back()).first) copies.clear();
  return copies;
}

/// Returns NaN if the value is no number.
double read_counter(BoxReader& reader, ChunkRef copy) {
  RecordReader& records = reader.records();
  const StateDict& stored = records.source().state_dict();
  if (!copy.entry->is_tensor) {
    constexpr size_t kMostCharacters = 64;
    const std::string text = with_file_context(stored, copy, [&] {
      return records.parser_of(copy).value_as_text(*read_whole_record(records, copy),
                                                   copy.entry->key, kMostCharacters);
    });
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    return error == std::errc() && end == text.data() + text.size() ? value : NAN;
  }
  const TensorHeader header =
      with_file_context(stored, copy, [&] { return records.peek_header(copy); });
  if (!header.foreign_type.empty()) return NAN;
  std::string element(element_bytes(copy.entry->dtype), '\0');
  reader.read(copy, copy.box(), element.data());
  reader.finish();
  reader.known_crcs().clear();
  std::vector<double> numbers;
  decode_numbers(copy.entry->dtype, element, numbers);
  return numbers[0];
}

void read_neighbours(Source& source, std::span<const ChunkRef> copies, std::span<double> values,
                     std::optional<BoxReader>& reader) {
  source.runtime().check_cancelled();
  std::vector<uint32_t> small;
  for (const ChunkRef copy : copies) {
    if (source.state_dict().stored_bytes(copy.chunk()) <= kHeadBytes) {
      small.push_back(copy.chunk().record);
    }
  }
  if (!reader) reader.emplace(source);
  reader->records().read_ahead(small);
  for (size_t i = 0; i < copies.size(); ++i) {
    try {
      values[i] = read_counter(*reader, copies[i]);
    } catch (const DamagedError&) {
      // The value stays unknown. A job that needs the record finds the damage itself.
      reader.emplace(source);
    }
  }
}

/// Collective. Every member gets all the values, with NaN for those that are unknown.
std::vector<double> read_counters(Source& source, std::span<const ChunkRef> copies) {
  constexpr size_t kCopiesPerTask = 64;
  Team& team = *source.runtime().team;
  const TaskRange mine = share_of(std::vector<int64_t>(copies.size(), 1), team);
  std::vector<double> values(mine.end - mine.begin, NAN);
  std::vector<std::optional<BoxReader>> readers(source.budget().workers);
  const size_t tasks = (values.size() + kCopiesPerTask - 1) / kCopiesPerTask;
  parallel_for(tasks, source.budget().workers, [&](int worker, size_t task) {
    const size_t first = task * kCopiesPerTask;
    const size_t count = std::min(kCopiesPerTask, values.size() - first);
    read_neighbours(source, copies.subspan(mine.begin + first, count),
                    std::span(values).subspan(first, count), readers[worker]);
  });
  source.settle();
  std::vector<double> all;
  gather(team, std::move(values),
         [&](const std::vector<double>& some) { all.insert(all.end(), some.begin(), some.end()); });
  return broadcast(team, std::move(all));
}

/// The value that comes most often. Among equals it is the largest, since a file that is left over
/// is the older one.
double usual_value(std::span<const double> values) {
  std::map<double, size_t, std::greater<>> counts;
  for (const double value : values) ++counts[value];
  return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
      ->first;
}

void compare_copies(std::span<const CounterCopy> copies, Findings& findings) {
  std::map<std::string_view, std::vector<const CounterCopy*>> by_counter;
  for (const CounterCopy& copy : copies) by_counter[copy.counter].push_back(&copy);
  std::set<std::string_view> odd_files;
  for (const auto& [counter, of_counter] : by_counter) {
    std::vector<double> values;
    for (const CounterCopy* copy : of_counter) values.push_back(copy->value);
    const double usual = usual_value(values);
    const CounterCopy& witness = **std::ranges::find(of_counter, usual, &CounterCopy::value);
    const int64_t others = std::ranges::count(values, usual) - 1;
    for (const CounterCopy* copy : of_counter) {
      if (copy->value == usual || !odd_files.insert(copy->file).second) continue;
      findings.add(make_finding(
          Code::mixed_saves,
          {.file = copy->file,
           .message = fmt::format("its {} is {}, but {} in {}{}, so they are not of one save",
                                  printable(counter), copy->value, usual, printable(witness.file),
                                  others > 0 ? " and " + count_of(others, "other file") : "")}));
    }
  }
}

/// Finds the files whose parameters are at another step than the rest. A parameter that is seldom
/// used, or was frozen for a time, lags too. So a file stands out only if none of its parameters is
/// at the usual step, and no parameter of the usual files is at its latest one. A single layer
/// counts only if it lags while all of the usual files' parameters are level.
class UnevenSteps {
 public:
  void add(const StepKey& key, std::string_view file, double step) {
    by_optimizer_[key.optimizer][file][step].insert(key.layer);
  }

  void report(Findings& findings) {
    for (const auto& [optimizer, files] : by_optimizer_) {
      if (files.size() > 1) compare_files(files);
    }
    for (const auto& [file, odd] : odd_files_) {
      if ((odd.layers < 2 && !odd.lags_alone) || usual_files_.contains(file)) continue;
      findings.add(make_finding(
          Code::uneven_steps,
          {.file = std::string(file),
           .message = fmt::format("its parameters have got to step {}, but those in other files to "
                                  "step {}",
                                  odd.step, odd.usual_step)}));
    }
  }

 private:
  /// The layers at each step, from the latest step down.
  using Steps = std::map<double, std::set<std::string_view>, std::greater<>>;
  using StepsByFile = std::map<std::string_view, Steps>;

  struct OddFile {
    double step = 0;
    double usual_step = 0;
    size_t layers = 0;
    bool lags_alone = false;
  };

  void compare_files(const StepsByFile& files) {
    std::vector<double> latest;
    for (const auto& [file, steps] : files) latest.push_back(steps.begin()->first);
    const double usual = usual_value(latest);
    std::set<double> of_usual_files;
    for (const auto& [file, steps] : files) {
      if (!steps.contains(usual)) continue;
      for (const auto& [step, layers] : steps) of_usual_files.insert(step);
    }
    for (const auto& [file, steps] : files) {
      const auto& [step, layers] = *steps.begin();
      if (of_usual_files.contains(step)) {
        usual_files_.insert(file);
      } else {
        OddFile& odd = odd_files_.try_emplace(file, OddFile{step, usual}).first->second;
        odd.layers += layers.size();
        odd.lags_alone = odd.lags_alone || (step < usual && of_usual_files.size() == 1);
      }
    }
  }

  std::map<std::string_view, StepsByFile> by_optimizer_;
  std::map<std::string_view, OddFile> odd_files_;
  std::set<std::string_view> usual_files_;
};

}  // namespace

SaveCheck check_counters(const StateDict& stored, const Runtime& runtime) {
  SaveCheck result;
  std::vector<CounterCopy> repeated(stored.counter_copies().begin(), stored.counter_copies().end());
  UnevenSteps uneven;
  if (const std::vector<ChunkRef> copies = list_counters(stored); !copies.empty()) {
    Source source(stored, runtime);
    const std::vector<double> values = read_counters(source, copies);
    for (size_t i = 0; i < copies.size(); ++i) {
      if (std::isnan(values[i])) continue;
      const Entry& entry = *copies[i].entry;
      const Chunk& chunk = copies[i].chunk();
      if (entry.replicas().empty()) {
        uneven.add(parse_step_key(entry.key).value(), stored.file_of(chunk).name, values[i]);
      } else {
        repeated.push_back({entry.key, stored.file_of(chunk).name, values[i]});
      }
      // A scan looks at more of an object than its CRCs.
      if (entry.is_tensor && source.state(chunk.record) == RecordState::sound) {
        result.sound_records.push_back(chunk.record);
      }
    }
  }
  compare_copies(repeated, result.findings);
  uneven.report(result.findings);
  return result;
}

}  // namespace shardkit
