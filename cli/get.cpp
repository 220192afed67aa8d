#include <algorithm>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "formats/npy.hpp"
#include "formats/values.hpp"
#include "lib/check/index_check.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/region.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

/// A box, and the dims of it that remain once those picked by a single index are dropped.
struct Selection {
  Box box;
  std::vector<size_t> dims;

  [[nodiscard]] Shape shape() const {
    Shape sizes;
    for (const size_t dim : dims) sizes.push_back(box.sizes[dim]);
    return sizes;
  }
};

/// As in Python, without steps: ranges are clipped, and negative numbers count from the end.
Selection parse_slice(std::string text, const Shape& shape) {
  const std::string typed = quote(text);
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '[' || letter == ']'; });
  std::vector<std::string> parts = text.empty() ? std::vector<std::string>() : split(text, ',');
  if (parts.size() > shape.size())
    fail("--slice {} has more dims than the shape {}", typed, format_shape(shape));
  parts.resize(shape.size(), ":");
  Selection selection{whole_box(shape)};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const std::vector<std::string> bounds = split(parts[dim], ':');
    const auto position = [&](const std::string& bound, std::optional<int64_t> fallback) {
      const std::optional<int64_t> number = bound.empty() ? fallback : parse_integer(bound);
      if (!number || bounds.size() > 2)
        fail("--slice {} is not like 0:2,:,5; steps are not supported", typed);
      return *number < 0 ? *number + shape[dim] : *number;
    };
    if (bounds.size() == 1) {
      selection.box.offsets[dim] = position(bounds[0], std::nullopt);
      selection.box.sizes[dim] = 1;
      if (selection.box.offsets[dim] < 0 || selection.box.offsets[dim] >= shape[dim]) {
        fail("--slice {}: dim {} of the shape {} has no index {}", typed, dim, format_shape(shape),
             bounds[0]);
      }
      continue;
    }
    const int64_t begin = std::clamp<int64_t>(position(bounds[0], 0), 0, shape[dim]);
    selection.box.offsets[dim] = begin;
    selection.box.sizes[dim] =
        std::clamp(position(bounds[1], shape[dim]), begin, shape[dim]) - begin;
    selection.dims.push_back(dim);
  }
  return selection;
}

/// Spells elements as nested lists, as they stream by.
class ListWriter {
 public:
  ListWriter(DType dtype, Shape shape, bool json)
      : dtype_(dtype), shape_(std::move(shape)), json_(json) {}

  std::string add(std::string_view elements) {
    std::string out;
    for (size_t at = 0; at < elements.size(); at += element_bytes(dtype_)) {
      if (written_ > 0)
        out += json_ ? "," : depth_ == shape_.size() ? ", " : ",\n" + std::string(depth_, ' ');
      out.append(shape_.size() - depth_, '[')
          .append(json_ ? element_json(&elements[at]) : format_element(dtype_, &elements[at]));
      ++written_;
      depth_ = shape_.size();
      for (int64_t run = 1; depth_ > 0 && written_ % (run *= shape_[depth_ - 1]) == 0; --depth_)
        out += ']';
    }
    return out;
  }

  [[nodiscard]] std::string finish() const { return written_ == 0 ? "[]" : ""; }

 private:
  std::string element_json(const char* element) {
    if (!is_floating(dtype_)) return lower_case(format_element(dtype_, element));
    decode_numbers(dtype_, {element, static_cast<size_t>(element_bytes(dtype_))}, numbers_);
    return dump_json(numbers_.size() == 1
                         ? number_json(numbers_[0])
                         : Json::array({number_json(numbers_[0]), number_json(numbers_[1])}));
  }

  DType dtype_;
  Shape shape_;
  bool json_;
  int64_t written_ = 0;
  size_t depth_ = 0;  ///< The lists that are open.
  std::vector<double> numbers_;
};

class GetCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "get",
        .summary = "Print a tensor, a slice of one, or another value",
        .description =
            "Reads only what it needs. A CRC covers a whole record, so the data of a slice is not "
            "checked; that "
            "of a whole tensor is. A value that is no tensor is printed as JSON. On a terminal a "
            "large tensor "
            "shows only its first corner.",
        .examples = {{"Two rows", "shardkit get run/step-1000 model.output.weight --slice 0:2,:"},
                     {"For NumPy", "shardkit get run/step-1000 model.output.weight -o output.npy"}},
        .exit_ok = "the value was read",
        .exit_negative = "it is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A checkpoint");
    flags.argument("KEY", key_, "A key, as inspect lists it");
    flags.option({"--slice", "SLICE", "As in Python, without steps: 0:2,:,-1", "all"}, slice_);
    flags.option({"-o,--output", "FILE",
                  "Write a .npy file; the small floats that NumPy lacks become float32"},
                 output_);
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.runtime);
  }

  int run(Session& session) override {
    if (!output_.empty()) require_report_path(output_, kNpyMagic);
    const Checkpoint checkpoint = session.open(path_, open_);
    const bool listed = std::any_of(checkpoint.entries.begin(), checkpoint.entries.end(),
                                    [&](const Entry& entry) { return entry.key == key_; });
    // The key may be missing because of the damage.
    if (!listed) check_structure(checkpoint).require_no_errors();
    const Entry& entry = checkpoint.entry(key_);
    check_index(checkpoint, &entry).require_no_errors();
    if (!entry.is_tensor) {
      if (!slice_.empty() || !output_.empty())
        fail("{} is no tensor, so --slice and -o do not apply", quote(key_));
      const std::string value = read_object_json(checkpoint, entry, session.runtime);
      session.console.line(session.console.json
                               ? fmt::format(R"({{"key":{},"value":{}}})", dump_json(key_), value)
                               : value);
    } else if (output_.empty()) {
      print_tensor(session, checkpoint, entry, parse_slice(slice_, entry.shape));
    } else {
      save_tensor(session, checkpoint, entry, parse_slice(slice_, entry.shape));
    }
    return kExitOk;
  }

 private:
  void save_tensor(Session& session, const Checkpoint& checkpoint, const Entry& entry,
                   const Selection& selection) const {
    catch_stop_signals();
    write_npy(checkpoint, entry, selection.box, selection.shape(), output_, session.runtime);
    if (npy_widens(entry.dtype))
      session.console.note(fmt::format("NumPy has no {}, so its numbers are written as float32",
                                       dtype_name(entry.dtype)));
    if (session.console.json) {
      print_json(session.console, {{"key", key_},
                                   {"dtype", dtype_name(entry.dtype)},
                                   {"shape", selection.shape()},
                                   {"path", output_}});
    }
  }

  void print_tensor(Session& session, const Checkpoint& checkpoint, const Entry& entry,
                    Selection selection) const {
    constexpr int64_t kScreenful = 2000;
    constexpr int64_t kCorner = 6;
    Console& console = session.console;
    const bool abbreviates = !console.json && !console.verbose && slice_.empty() &&
                             Console::is_terminal() && volume(entry.shape) > kScreenful;
    if (abbreviates) {
      for (int64_t& size : selection.box.sizes) size = std::min(size, kCorner);
    }
    session.runtime.progress = {};
    ListWriter lists(entry.dtype, selection.shape(), console.json);
    // JSON is held back until the CRCs have been checked, so that the output is one document.
    std::string held;
    read_region(checkpoint, entry, selection.box, session.runtime, [&](std::string_view elements) {
      if (console.json) {
        held += lists.add(elements);
      } else {
        console.print(lists.add(elements));
      }
    });
    held += lists.finish();
    console.line(!console.json ? held
                               : fmt::format(R"({{"key":{},"dtype":"{}","shape":{},"value":{}}})",
                                             dump_json(key_), dtype_name(entry.dtype),
                                             dump_json(selection.shape()), held));
    if (abbreviates)
      console.note(fmt::format("this is {} of {}; use --slice, -o or -v for more",
                               to_string(selection.box), format_shape(entry.shape)));
  }

  std::string path_;
  std::string key_;
  std::string slice_;
  std::string output_;
  OpenOptions open_;
};

}  // namespace

std::unique_ptr<Command> make_get_command() { return std::make_unique<GetCommand>(); }

}  // namespace shardkit::cli
