#include "shardkit/reshard.hpp"

#include "cli/signals.hpp"
#include "cli/write_command.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

std::vector<double> parse_weights(const std::string& text) {
  std::vector<double> weights;
  try {
    for (std::string number : split(text, ',')) {
      number.erase(0, number.find_first_not_of(' '));
      weights.push_back(to_non_negative(number));
    }
  } catch (const WrongValue&) {
    throw_wrong_value("numbers from 0 up, such as 1,2,5");
  }
  return weights;
}

class AverageCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "average",
        .summary = "Write the mean of several steps",
        .description =
            "The sources may have any layouts and formats, but must have the same keys and "
            "shapes. The steps of one run are taken oldest first. Weights, learned scalars and "
            "optimizer state are summed in float64 and rounded once. Integers, counters, other "
            "training state, objects, dtypes, side files and the layout come from the last source. "
            "Reads and checks every byte that goes into the output.",
        .examples = {{"Just the weights",
                      "shardkit average run/step-500 run/step-1000 -o mean --include 'model.*'"},
                     {"Later steps count more",
                      "shardkit average run/step-500 run/step-1000 -o later --weights 1,3"}},
        .exit_ok = "the output is written and synced",
        .exit_negative = "a source is damaged",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.arguments("SRC", sources_, "The steps or checkpoints to read; they are never changed");
    flags.option(
        {.names = "-o,--output",
         .value = "CKPT",
         .help = "Where to write, on a disk or under s3://; it appears whole or not at all",
         .required = true},
        target_);
    flags.option(
        {"--weights", "X,Y,...",
         "A weight for each source, with steps oldest first; they are divided by their sum",
         "equal"},
        [&](const std::string& text) { weights_ = parse_weights(text); });
    add_format_flags(flags, "that of the last source");
    add_shared_flags(flags, session);
  }

  int run(Session& session) override {
    return write(session, [&] {
      catch_stop_signals();
      return average(sources_, target_, {weights_, open_, options_}, session.resources);
    });
  }

 private:
  std::vector<std::string> sources_;
  std::vector<double> weights_;
};

}  // namespace

std::unique_ptr<Command> make_average_command() { return std::make_unique<AverageCommand>(); }

}  // namespace shardkit::cli
