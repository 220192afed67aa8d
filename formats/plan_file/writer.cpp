#include "shardkit/plan.hpp"

#include "formats/plan_file/reader.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/layout/save_plan.hpp"

namespace shardkit {
namespace {

/// The text that every plan file starts with, by which an existing one is known to be safe to
/// replace.
std::string file_start() { return fmt::format(R"({{"format": "{}")", plan_file::kFormatTag); }

/// The members of one part's JSON object, without the braces.
std::string encode_part(const Plan::Boxes::OfPart& part) {
  std::string out = part.name.empty() ? "" : fmt::format("\"part\": {}, ", dump_json(part.name));
  out += fmt::format("\"world_size\": {}, ", part.boxes.world_size);
  Json mesh = Json::object();
  for (const MeshAxis& axis : part.mesh) mesh[axis.name] = axis.size;
  if (!mesh.empty()) out += fmt::format("\"mesh\": {}, ", dump_json(mesh));
  if (!part.layout_text.empty()) {
    out += fmt::format("\"layout\": {}, ", dump_json(part.layout_text));
  }
  // One chunk a line, so that plans can be read, edited and compared as text.
  out += "\"entries\": [";
  for (const Entry& entry : part.boxes.entries) {
    out += fmt::format("{}\n {{\"key\": {}, ", &entry == part.boxes.entries.data() ? "" : ",",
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
  return out + "]";
}

}  // namespace

ReportFile claim_plan_file(const std::string& path) { return {path, file_start()}; }

void write_plan_file(const Plan& plan, const ReportFile& file) {
  if (!plan.boxes) throw_cannot_run("only a plan that make_plan() gave can be written");
  const std::vector<Plan::Boxes::OfPart>& parts = plan.boxes->parts;
  std::string out = fmt::format("{}, \"version\": {}, ", file_start(), plan_file::kVersion);
  out += encode_part(parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) {
    out += fmt::format("{}\n{{{}}}", i == 1 ? ",\n\"parts\": [" : ",", encode_part(parts[i]));
  }
  file.write(out + (parts.size() > 1 ? "]}\n" : "}\n"));
}

}  // namespace shardkit
