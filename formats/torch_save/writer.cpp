#include "formats/torch_save/writer.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "formats/torch_save/archive_set.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/text/format.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// Builds nested dicts and lists from paths.
class Nest {
 public:
  Nest(pickle::Document& document, size_t entry_count)
      : document_(document),
        root_(container(Kind::dict)),
        budget_(static_cast<int64_t>(entry_count), "the nesting") {}

  [[nodiscard]] Value root() const { return root_; }

  void put(const Entry& entry, Value value) {
    const NestingPath path = path_or_key(entry);
    Value parent = root_;
    for (size_t depth = 0; depth < path.size(); ++depth) {
      const bool by_name = std::holds_alternative<std::string>(path[depth]);
      if (!parent.is(by_name ? Kind::dict : Kind::list) || !containers_.contains(&parent.node())) {
        clash(entry);
      }
      const auto [place, is_new] = places_.try_emplace({&parent.node(), path[depth]});
      if (is_new) {
        place->second = make_room(
            parent, path[depth],
            std::count(entry.integer_steps.begin(), entry.integer_steps.end(), depth) > 0);
        parent.items()[place->second] =
            depth + 1 == path.size()
                ? value
                : container(std::holds_alternative<std::string>(path[depth + 1]) ? Kind::dict
                                                                                 : Kind::list);
      } else if (depth + 1 == path.size()) {
        clash(entry);
      }
      parent = parent.items()[place->second];
    }
  }

 private:
  [[noreturn]] static void clash(const Entry& entry) {
    fail("the nesting of {} clashes with another key's; leave one out or rename it",
         quote(entry.key));
  }

  Value container(Kind kind) {
    const Value value = document_.make(kind);
    containers_.insert(&value.node());
    return value;
  }

  /// A list's missing positions become None, as in PyTorch.
  size_t make_room(Value parent, const PathStep& step, bool was_integer) {
    std::vector<Value>& items = parent.items();
    if (const auto* name = std::get_if<std::string>(&step)) {
      // An optimizer would load state under "0" without a word, and never use it.
      const std::optional<int64_t> number = was_integer ? parse_integer(*name) : std::nullopt;
      items.insert(items.end(),
                   {number ? pickle::integer(*number) : document_.text(*name), Value()});
      return items.size() - 1;
    }
    const auto position = static_cast<size_t>(std::get<int64_t>(step));
    if (position >= items.size()) {
      budget_.spend(position - items.size());
      items.resize(position + 1);
    }
    return position;
  }

  pickle::Document& document_;
  std::set<const pickle::Node*> containers_;
  Value root_;
  WorkBudget budget_;
  std::map<std::pair<const pickle::Node*, PathStep>, size_t> places_;
};

void require_one_scale(const WriteJob& job, RecordReader& reader, const Entry& entry) {
  for_each_copy(entry, [&](ChunkRef chunk) {
    if (chunk.box().empty()) return;
    const TensorHeader header =
        blaming(job.checkpoint(), chunk, [&] { return reader.peek_header(chunk); });
    if (header.quantization != job.header(entry).quantization) {
      fail(
          "the chunks of {} have different scales, so they make no one tensor; leave it out with "
          "--exclude",
          quote(entry.key));
    }
  });
}

ChunkRef only_chunk(const WriteJob& job, const Entry& entry) {
  for (uint32_t i = 0; i < entry.chunks.size(); ++i) {
    if (same_dims(entry.boxes[i].sizes(), entry.shape)) return {&entry, i};
  }
  fail("{} is a {} in several chunks, which cannot be joined; leave it out with --exclude",
       quote(entry.key), printable(job.header(entry).foreign_type));
}

}  // namespace

CopyPlan plan_torch_file(const WriteJob& job) {
  CopyPlan plan;
  ArchiveSet archives(plan);
  pickle::Document document;
  Nest nest(document, job.checkpoint().entries.size());
  RecordReader reader(job.source);
  std::deque<Archive> objects;
  for (const Entry& entry : job.checkpoint().entries) {
    if (entry.is_tensor && !job.is_foreign(entry)) {
      if (is_quantized(entry.dtype)) require_one_scale(job, reader, entry);
      nest.put(entry, archives.tensor(document, entry, whole_box(entry.shape),
                                      {.dtype = job.dtype(entry),
                                       .quantization = job.header(entry).quantization}));
      continue;
    }
    const ChunkRef chunk = only_chunk(job, entry);
    const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
    archives.adopt_record(objects.emplace_back(*record), chunk);
    nest.put(entry, objects.back().root());
    reader.drop_scratch();
  }
  archives.end_file("", nest.root());
  archives.finish();
  return plan;
}

}  // namespace shardkit::torch_save
