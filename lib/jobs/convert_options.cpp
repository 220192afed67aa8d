#include "lib/jobs/convert_options.hpp"

#include <algorithm>
#include "lib/base/text.hpp"
#include "lib/copy/compress.hpp"
#include "lib/format/registry.hpp"
#include "shardkit/formats.hpp"

namespace shardkit {
namespace {

/// The formats whose writers have an ability, each by its name or its title.
std::string formats_that(bool WriteTraits::*ability, std::string_view FormatTraits::*label) {
  std::vector<std::string_view> labels;
  for (const auto& format : registry().formats) {
    const FormatTraits traits = format->traits();
    if (traits.writes && (*traits.writes).*ability) labels.push_back(traits.*label);
  }
  return join(labels, " or ");
}

/// The source's format, if only such a source can be written in it; else null.
const Format* format_that_source_keeps(const StateDict& source) {
  const Format* own = registry().find(source.origin().format);
  const bool has_one_origin =
      std::ranges::all_of(source.origins().subspan(1), &Origin::is_only_an_input);
  if (own == nullptr || !has_one_origin || source.origin().is_rearranged) {
    return nullptr;
  }
  const std::optional<WriteTraits> writes = own->traits().writes;
  return writes && writes->sharding == Sharding::as_saved ? own : nullptr;
}

const Format& find_target_format(const StateDict& source, const std::string& name) {
  const Format* kept = format_that_source_keeps(source);
  if (name.empty()) {
    const bool is_kept = kept != nullptr && !kept->traits().writes.value().is_kept_only_on_request;
    return is_kept ? *kept : registry().default_target();
  }
  if (kept != nullptr && kept->traits().name == name) return *kept;

  std::vector<std::string> targets;
  for (const FormatInfo& format : list_formats()) {
    if (!format.is_target) continue;
    if (format.name == name) return *registry().find(name);
    targets.push_back(format.name);
  }
  throw_cannot_run("{} cannot be written as {}; the formats are {}", printable(source.path()),
                   quote(name), join(targets, ", "));
}

}  // namespace

const Format& choose_target_format(const StateDict& source, const ConvertOptions& options,
                                   const Runtime& runtime) {
  const Format& format = find_target_format(source, options.format);
  const WriteTraits writes = format.traits().writes.value();
  if (options.max_shard_bytes && !writes.limits_file_size) {
    throw_cannot_run("--max-shard-size needs --to {}",
                     formats_that(&WriteTraits::limits_file_size, &FormatTraits::name));
  }
  if (options.max_shard_bytes && *options.max_shard_bytes <= 0) {
    throw_cannot_run("--max-shard-size must be above 0");
  }
  if (writes.sharding == Sharding::whole_tensors && names_a_layout(options.layout)) {
    throw_cannot_run("{} holds whole tensors, so a layout does not apply", format.traits().name);
  }
  if (options.dtype && !is_castable(*options.dtype)) {
    throw_cannot_run("nothing can be cast to {}", dtype_name(*options.dtype));
  }
  if (options.zstd_level) {
    if (!writes.can_compress) {
      throw_cannot_run("only {} can be compressed",
                       formats_that(&WriteTraits::can_compress, &FormatTraits::title));
    }
    // This throws on a bad level or too little memory, which should be known before the work.
    static_cast<void>(compression_threads(*options.zstd_level, runtime));
  }
  format.check_options(options);
  return format;
}

}  // namespace shardkit
