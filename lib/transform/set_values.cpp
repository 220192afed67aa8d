#include "lib/transform/set_values.hpp"

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// Whether a word such as "step" in the last name of the key says that its value counts something.
bool is_named_a_count(const Entry& entry) {
  return frameworks().has_word(WordList::counter, Name(last_name_of(entry.stored_key())));
}

class ValueSetter {
 public:
  ValueSetter(const StateDict& source, const SetRule& rule, const Runtime& runtime)
      : state_dict_(source),
        rule_(rule),
        source_(source, runtime),
        reader_(source_),
        builder_(StateDictBuilder::sharing_storage_of(source)) {
    builder_.keep_findings_of(source);
    for (const Entry& entry : source.entries()) builder_.add_entry(entry);
  }

  void set(const Entry& old) {
    if (old.is_tensor && volume(old.shape) != 1) {
      throw_cannot_run("--set changes only objects and scalars, and {} is {}", quote(old.key),
                       describe_entry(old));
    }
    Entry entry = old.emptied();
    Chunk chunk = old.is_tensor ? scalar_chunk(old) : object_chunk(old);
    chunk.rank = old.chunks().at(0).rank;
    entry.add_chunk(whole_box(old.shape), chunk);
    builder_.replace_entry(std::move(entry));
  }

  StateDict finish() && { return std::move(builder_).finish(); }

 private:
  static constexpr size_t kLongestInteger = 32;

  /// Runs `encode`, and makes a message of what it says is wanted.
  std::string encoded_for(const Entry& entry, const std::function<std::string()>& encode) const {
    try {
      return encode();
    } catch (const Fault& wanted) {
      throw_cannot_run("--set cannot make {} {}: it takes {}", quote(entry.key),
                       printable(rule_.json), wanted.what());
    }
  }

  uint32_t add_record(std::string bytes, uint32_t origin, Record record) {
    record.stored = {0, std::ssize(bytes)};
    record.file = builder_.add_file({.name = "--set",
                                     .content = std::make_shared<MemoryBytes>(std::move(bytes)),
                                     .synthetic = true},
                                    origin);
    return builder_.add_record(record);
  }

  Chunk scalar_chunk(const Entry& old) {
    std::string element =
        encoded_for(old, [&] { return encode_element(old.dtype, parse_json(rule_.json)); });
    const Record record{.crc = crc_of(element), .bare = true};
    return {.record = add_record(std::move(element), /*origin=*/0, record),
            .view = builder_.add_view({.strides = row_major_strides(old.shape)})};
  }

  Chunk object_chunk(const Entry& old) {
    const ChunkRef chunk{&old, 0};
    const std::unique_ptr<Readable> stored = read_whole_record(reader_, chunk);
    RecordParser& parser = reader_.parser_of(chunk);
    std::string bytes = encoded_for(old, [&] {
      if (is_named_a_count(old) && !as_whole_number(parse_json(rule_.json)) &&
          parse_integer(parser.value_as_text(*stored, old.key, kLongestInteger))) {
        throw_invalid("a whole number, since it counts");
      }
      return parser.with_value(*stored, rule_.json);
    });
    reader_.drop_scratch();
    return {.record = add_record(std::move(bytes), state_dict_.file_of(chunk.chunk()).origin, {})};
  }

  const StateDict& state_dict_;
  const SetRule& rule_;
  Source source_;
  RecordReader reader_;
  StateDictBuilder builder_;
};

}  // namespace

SetRule parse_set_rule(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw_cannot_run("--set takes KEY=JSON, not {}", quote(text));
  }
  SetRule rule{text.substr(0, equals), text.substr(equals + 1)};
  try {
    static_cast<void>(parse_json(rule.json));
  } catch (const Fault&) {
    throw_cannot_run(
        R"(--set {}: {} is no JSON value; write one such as 3e-4, true, [1, 2] or, with quotes that outlast the shell, '"text"')",
        quote(rule.glob), quote(rule.json));
  }
  return rule;
}

std::vector<std::string> keys_to_set(const StateDict& source, const SetRule& rule) {
  std::vector<std::string> keys = keys_where(
      source, [&](const Entry& entry) { return glob_matches(rule.glob, entry.stored_key()); });
  if (keys.empty()) {
    keys =
        keys_where(source, [&](const Entry& entry) { return glob_matches(rule.glob, entry.key); });
  }
  return keys;
}

StateDict set_values(const StateDict& source, std::span<const std::string> keys,
                     const SetRule& rule, const Runtime& runtime) {
  ValueSetter setter(source, rule, runtime);
  for (const std::string& key : keys) setter.set(source.entry(key));
  return std::move(setter).finish();
}

}  // namespace shardkit
