#include "shardkit/plan_file.hpp"

#include "formats/plan_file/reader.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/layout/sharding.hpp"

namespace shardkit {
namespace {

/// What every plan file that we write starts with.
std::string file_start() { return fmt::format(R"({{"format": "{}")", plan_file::kFormatTag); }

std::string encode_plan_file(const StateDict& plan) {
  // One chunk a line, so that plans can be read, edited and compared as text.
  std::string out = fmt::format("{}, \"version\": {}, \"world_size\": {}, \"entries\": [",
                                file_start(), plan_file::kVersion, ranks_of(plan));
  for (const Entry& entry : plan.entries()) {
    out += fmt::format("{}\n {{\"key\": {}, ", &entry == plan.entries().data() ? "" : ",",
                       dump_json(entry.key));
    if (!entry.is_tensor) {
      out += fmt::format("\"rank\": {}}}", entry.chunks()[0].rank);
      continue;
    }
    out += fmt::format(R"("dtype": "{}", "shape": {}, "chunks": [)", dtype_name(entry.dtype),
                       format_shape(entry.shape));
    for (size_t i = 0; i < entry.chunks().size(); ++i) {
      out +=
          fmt::format("{}\n  {{\"rank\": {}, \"offsets\": {}, \"sizes\": {}}}", i == 0 ? "" : ",",
                      entry.chunks()[i].rank, format_shape(entry.boxes()[i].offsets()),
                      format_shape(entry.boxes()[i].sizes()));
    }
    out += "]}";
  }
  return out + "]}\n";
}

}  // namespace

ReportFile claim_plan_file(const std::string& path) { return {path, file_start()}; }

void write_plan_file(const StateDict& plan, const ReportFile& file) {
  check_structure(plan, Resources()).require_no_errors();
  file.write(encode_plan_file(plan));
}

}  // namespace shardkit
