#include <algorithm>
#include <numeric>

#include "cli/command.hpp"
#include "cli/get/list_writer.hpp"
#include "cli/get/slice.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "shardkit/reader.hpp"

namespace shardkit::cli {
namespace {

class GetCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "get",
        .summary = "Print a tensor, a slice of one, or another value",
        .description =
            "Reads little more than it needs. A CRC covers a whole record, and each record of up "
            "to "
            "4 MiB is checked, even for a slice. A larger one is checked if the slice holds it "
            "whole, or if a whole tensor fills most of it. A warning says when a CRC was left "
            "unchecked. A "
            "value that is no tensor is printed as JSON. On a terminal a large tensor shows only "
            "its first corner.",
        .examples = {{"Two rows", "shardkit get run/step-1000 model.output.weight --slice 0:2,:"},
                     {"For NumPy", "shardkit get run/step-1000 model.output.weight -o output.npy"}},
        .exit_ok = "the value was read",
        .exit_negative = "it is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A step or a checkpoint");
    flags.argument("KEY", key_, "A key, as inspect lists it");
    flags.option({"--slice", "SLICE", "As in Python, without steps: 0:2,:,-1", "all"}, slice_);
    flags.option({"-o,--output", "FILE",
                  "Write a .npy file; the small floats that NumPy lacks become float32"},
                 output_path_);
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    std::optional<ReportFile> output;
    if (!output_path_.empty()) {
      output = claim_npy_file(output_path_);
      session.yield_stdout_to(*output);
    } else {
      // No progress is shown, since it would be drawn in among the values.
      session.resources.progress = {};
    }
    const std::shared_ptr<const Checkpoint> checkpoint = session.open(path_, open_);
    session.announce(describe(*checkpoint, key_), path_);
    if (output) output->keep_as_private_as(*checkpoint, key_);

    const Reader reader(checkpoint, session.resources);
    const EntryInfo entry = reader.entry(key_);
    session.console.warn(reader.check_copies(key_).warnings);
    if (!entry.is_tensor) {
      print_object(session.console, reader);
    } else if (output) {
      save_tensor(session.console, reader, entry, *output);
    } else {
      print_tensor(session.console, reader, entry);
    }
    return kExitOk;
  }

 private:
  /// The text that adds the warnings to a JSON object, if there are any.
  static std::string warnings_member(const Console& console) {
    if (console.warnings().empty()) return "";
    return R"(,"warnings":)" + dump_json(findings_json(console.warnings()));
  }

  void print_object(Console& console, const Reader& reader) const {
    if (!slice_.empty() || !output_path_.empty()) {
      throw_usage_error("{} is no tensor, so --slice and -o do not apply", quote(key_));
    }
    const std::string value = reader.object_json(key_);
    console.line(console.json ? fmt::format(R"({{"key":{},"value":{}{}}})", dump_json(key_), value,
                                            warnings_member(console))
                              : value);
  }

  void save_tensor(Console& console, const Reader& reader, const EntryInfo& entry,
                   const ReportFile& output) const {
    const Selection selection = parse_slice(slice_, entry.shape);
    catch_stop_signals();
    const ReadReport read = write_npy(reader, key_, selection.box, selection.shape(), output);
    if (!output.is_standard_output()) console.committed_target = output.path();
    console.warn(read.warnings);
    if (npy_widens(entry.dtype)) {
      console.note(fmt::format("NumPy has no {}, so its numbers are written as float32",
                               dtype_name(entry.dtype)));
    }
    if (console.json) {
      print_json(console, {{"key", key_},
                           {"dtype", dtype_name(entry.dtype)},
                           {"shape", selection.shape()},
                           {"path", output.path()}});
    }
  }

  void print_tensor(Console& console, const Reader& reader, const EntryInfo& entry) const {
    constexpr int64_t kScreenful = 2000;
    constexpr int64_t kCorner = 6;
    Selection selection = parse_slice(slice_, entry.shape);
    const int64_t elements =
        std::accumulate(entry.shape.begin(), entry.shape.end(), int64_t{1}, std::multiplies());
    const bool abbreviates = !console.json && !console.verbose && slice_.empty() &&
                             Console::is_terminal() && elements > kScreenful;
    if (abbreviates) {
      for (int64_t& size : selection.box.sizes) size = std::min(size, kCorner);
    }

    ListWriter lists(entry.dtype, selection.shape(), console.json);
    // JSON is held back until the CRCs have been checked, so that the output is one document.
    std::string held;
    const ReadReport read =
        reader.stream_box(key_, selection.box, [&](std::span<const std::byte> some) {
          if (console.json) {
            held += lists.add(some);
          } else {
            console.print(lists.add(some));
          }
        });
    held += lists.finish();
    if (console.json) {
      console.warn(read.warnings);
      console.line(fmt::format(R"({{"key":{},"dtype":"{}","shape":{},"value":{}{}}})",
                               dump_json(key_), dtype_name(entry.dtype),
                               dump_json(selection.shape()), held, warnings_member(console)));
      return;
    }
    console.line(held);
    console.warn(read.warnings);
    if (abbreviates) {
      console.note(fmt::format("this is {} of {}; use --slice, -o or -v for more",
                               format_box(selection.box), format_shape(entry.shape)));
    }
  }

  std::string path_;
  std::string key_;
  std::string slice_;
  std::string output_path_;
  OpenOptions open_;
};

}  // namespace

std::unique_ptr<Command> make_get_command() { return std::make_unique<GetCommand>(); }

}  // namespace shardkit::cli
