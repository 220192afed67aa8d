#include "formats/common/formats.hpp"
#include "formats/common/index_file.hpp"
#include "formats/plan_file/reader.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::plan_file {
namespace {

class PlanFileFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "plan", .title = "plan files"};
  }

  /// Takes any JSON object, perhaps after a byte-order mark or a comment, so that read() can
  /// explain why another kind of JSON is no plan.
  [[nodiscard]] Evidence recognize_file(const std::string& /*name*/,
                                        std::string_view head) const override {
    const size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
    const bool looks_like_json =
        first != std::string_view::npos && (head[first] == '{' || head[first] == '/');
    return looks_like_json ? Evidence::guess : Evidence::none;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    builder.origin().likely_writer = "shardkit";
    builder.origin().has_data = false;
    read_index_file(builder, {.name = request.file},
                    [&](const std::shared_ptr<const Readable>& content) {
                      read_plan(read_all(*content, limits::kJsonBytes), request.part, builder);
                    });
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<PlanFileFormat>(); }

}  // namespace shardkit::plan_file
