// nanotron saves each parameter in a folder that is named for its module, with a safetensors file
// for each rank that has a share of it. That file's header says which slices of the whole it holds.
#include <algorithm>
#include <set>

#include "formats/common/formats.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::nanotron {
namespace {

constexpr std::string_view kWeightsFolder = "model/";
constexpr std::string_view kFilePrefix = "model_";
constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::string_view kRanksMark = "_pp-rank-";

/// "a.b.weight" for "model/a/b/model_weight_pp-rank-0-of-1_tp-rank-0-of-2.safetensors".
std::string parameter_of_file(const std::string& file) {
  std::vector<std::string> steps = split(file.substr(kWeightsFolder.size()), '/');
  std::string& name = steps.back();
  // Some versions put the prefix and the suffix around a name that has them already.
  const size_t inner_suffix = name.find(kFileSuffix);
  const bool is_doubled = inner_suffix != name.rfind(kFileSuffix);
  name.resize(std::min(name.rfind(kRanksMark), inner_suffix));
  name.erase(0, kFilePrefix.size());
  if (is_doubled && name.starts_with(kFilePrefix)) name.erase(0, kFilePrefix.size());
  return join(steps, ".");
}

int64_t parse_size_or_index(std::string_view text) {
  const std::optional<int64_t> number = parse_integer(text);
  if (!number || *number < 0) throw_invalid("{} is no size or index", quote(text));
  return *number;
}

/// Reads a Python tuple, such as "(8,)" or "(np.int64(8), 4)".
Shape parse_shape(std::string text) {
  std::erase_if(text, [](char letter) { return letter == '(' || letter == ')' || letter == ' '; });
  constexpr std::string_view kNumpyType = "np.int64";
  Shape shape;
  for (std::string& item : split(text, ',')) {
    if (item.starts_with(kNumpyType)) item.erase(0, kNumpyType.size());
    if (!item.empty()) shape.push_back(parse_size_or_index(item));
  }
  return shape;
}

/// Reads "0,4,None|None,None,None" as Python would apply these slices to a tensor of `shape`.
Box parse_slices(const std::string& text, const Shape& shape) {
  const std::vector<std::string> slices = split(text, '|');
  if (slices.size() > shape.size()) throw_invalid("{} has too many dims", quote(text));
  Box box = whole_box(shape);
  for (size_t dim = 0; dim < slices.size(); ++dim) {
    const std::vector<std::string> fields = split(slices[dim], ',');
    if (fields.size() != 3 || (fields[2] != "None" && fields[2] != "1")) {
      throw_invalid("{} is no slice of neighbouring rows", quote(slices[dim]));
    }
    const auto bound = [&](const std::string& field, int64_t if_none) {
      return field == "None" ? if_none : std::min(parse_size_or_index(field), shape[dim]);
    };
    box.offsets[dim] = bound(fields[0], 0);
    box.sizes[dim] = std::max<int64_t>(bound(fields[1], shape[dim]) - box.offsets[dim], 0);
  }
  return box;
}

/// What one file holds of its parameter. Throws Fault.
JoinedEntry read_share(const ModelPiece& piece, size_t number) {
  const Entry* data = piece.stored->find("data");
  if (data == nullptr) throw_invalid("it has no tensor 'data'");
  JoinedEntry share{.path = {parameter_of_file(piece.file)}, .shape = data->shape};
  if (name_of(piece.file).find(kRanksMark) == std::string::npos) {
    share.blocks = {whole_block(number, *data)};
    return share;
  }
  const safetensors::Metadata header = safetensors::metadata_of(*piece.stored);
  const auto shape = header.find("unsharded_shape");
  const auto pairs = header.find("local_global_slices_pairs");
  if (shape == header.end() || pairs == header.end() || pairs->second.empty()) {
    throw_invalid("its header does not say which slices it holds");
  }
  share.shape = parse_shape(shape->second);
  if (share.shape.size() != data->shape.size()) {
    throw_invalid("it is {}, and the whole is {}", format_shape(data->shape),
                  format_shape(share.shape));
  }
  for (const std::string& pair : split(pairs->second, ';')) {
    const std::vector<std::string> sides = split(pair, '#');
    if (sides.size() != 2) throw_invalid("{} is no pair of slices", quote(pair));
    Box own = parse_slices(sides[0], data->shape);
    Box in_whole = parse_slices(sides[1], share.shape);
    if (own.sizes != in_whole.sizes) throw_invalid("the slices {} differ in size", quote(pair));
    share.blocks.push_back({number, data, std::move(own), std::move(in_whole.offsets)});
  }
  return share;
}

/// A stage may have no parameters, so its lack proves no damage. But nothing shows that it had
/// none.
void require_all_stages(std::span<const ModelPiece> pieces) {
  std::set<int64_t> stages;
  int64_t count = 0;
  for (const ModelPiece& piece : pieces) {
    const size_t mark = piece.file.rfind(kRanksMark);
    if (mark == std::string::npos) continue;
    const std::string rest = piece.file.substr(mark + kRanksMark.size());
    const std::vector<int64_t> numbers =
        match_numbers("#-of-#", rest.substr(0, rest.find_first_of("_.")));
    if (numbers.empty()) continue;
    stages.insert(numbers[0]);
    count = std::max(count, numbers[1]);
  }
  stages.insert(count);
  if (const std::optional<int64_t> stage = first_hole(stages)) {
    throw_cannot_run("no file has weights of stage {} of their {}", *stage, count);
  }
}

class NanotronJoiner final : public Joiner {
 public:
  [[nodiscard]] std::vector<std::string> find_pieces(
      std::span<const std::string> files) const override {
    std::vector<std::string> pieces;
    if (std::ranges::count(files, "checkpoint_metadata.json") == 0) return pieces;
    std::ranges::copy_if(files, std::back_inserter(pieces), [](const std::string& file) {
      return file.starts_with(kWeightsFolder) && name_of(file).starts_with(kFilePrefix) &&
             file.ends_with(kFileSuffix);
    });
    return pieces;
  }

  [[nodiscard]] bool stands_alone(const JoinRequest& request) const override {
    return request.pieces[0].stored->find("data") == nullptr;
  }

  /// The shares of a parameter are entries of one key, which the join puts together.
  [[nodiscard]] JoinPlan plan(const JoinRequest& request) const override {
    require_all_stages(request.pieces);
    JoinPlan plan;
    for (size_t number = 0; number < request.pieces.size(); ++number) {
      const ModelPiece& piece = request.pieces[number];
      try {
        plan.entries.push_back(read_share(piece, number));
      } catch (const Fault& fault) {
        throw_cannot_run("as for {}, {}", printable(piece.file), fault.what());
      }
    }
    return plan;
  }
};

}  // namespace

std::unique_ptr<Joiner> make_joiner() { return std::make_unique<NanotronJoiner>(); }

}  // namespace shardkit::nanotron
