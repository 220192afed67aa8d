#include <algorithm>

#include "cli/command.hpp"
#include "cli/get/list_writer.hpp"
#include "cli/get/slice.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "cli/signals.hpp"
#include "formats/npy.hpp"
#include "formats/values.hpp"
#include "lib/model/index_check.hpp"
#include "lib/read/region.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

class GetCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "get",
        .summary = "Print a tensor, a slice of one, or another value",
        .description =
            "Reads only what it needs. A CRC covers a whole record, so the data of a slice is not "
            "checked; that of a whole tensor is. A value that is no tensor is printed as JSON. On "
            "a terminal a large tensor shows only its first corner.",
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
    if (!output_.empty()) session.claim_report_path(output_, kNpyMagic);
    const Checkpoint checkpoint = session.open(path_, open_);
    const bool listed = std::any_of(checkpoint.entries.begin(), checkpoint.entries.end(),
                                    [&](const Entry& entry) { return entry.key == key_; });
    // The key may be missing because of the damage.
    if (!listed) check_structure(checkpoint).require_no_errors();
    const Entry& entry = checkpoint.entry(key_);
    check_index(checkpoint, &entry).require_no_errors();
    if (!entry.is_tensor) {
      if (!slice_.empty() || !output_.empty()) {
        throw_cannot_run("{} is no tensor, so --slice and -o do not apply", quote(key_));
      }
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
    if (npy_widens(entry.dtype)) {
      session.console.note(fmt::format("NumPy has no {}, so its numbers are written as float32",
                                       dtype_name(entry.dtype)));
    }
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
    if (abbreviates) {
      console.note(fmt::format("this is {} of {}; use --slice, -o or -v for more",
                               to_string(selection.box), format_shape(entry.shape)));
    }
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
