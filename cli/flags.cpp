#include "cli/flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>

#include "lib/base/text.hpp"

namespace shardkit::cli {

void Flags::argument(const std::string& name, std::string& target, const std::string& help,
                     bool required) {
  app_.add_option(name, target, help)->required(required)->type_name("");
}

void Flags::arguments(const std::string& name, std::vector<std::string>& target,
                      const std::string& help) {
  // CLI11's own conversion would take a path in square brackets for a list.
  const auto take_all = [&target](const CLI::results_t& values) {
    target = values;
    return true;
  };
  app_.add_option(name, CLI::callback_t(take_all), help)
      ->required()
      ->expected(1, -1)
      ->allow_extra_args()
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("");
}

void Flags::flag(const std::string& names, bool& target, const std::string& help) {
  app_.add_flag(names, target, help)->group(group_);
}

void Flags::option(const FlagSpec& option, std::function<void(const std::string&)> take) {
  const std::string name = split(option.names, ',').back();
  const auto take_all = [name, take = std::move(take)](const CLI::results_t& values) {
    for (const std::string& value : values) {
      try {
        take(value);
      } catch (const WrongValue& wanted) {
        throw_usage_error("{} takes {}, not {}", name, wanted.what(), quote(value));
      }
    }
    return true;
  };
  CLI::Option* added = app_.add_option(option.names, CLI::callback_t(take_all), option.help);
  added->type_name(option.value)
      ->default_str(option.fallback)
      ->required(option.required)
      ->group(group_);
  added->multi_option_policy(option.repeats ? CLI::MultiOptionPolicy::TakeAll
                                            : CLI::MultiOptionPolicy::Throw);
}

void Flags::option(const FlagSpec& option, std::string& target) {
  this->option(option, [&target](const std::string& value) {
    // An unset shell variable gives an empty value, which must not read as the option being absent.
    if (value.empty()) throw_wrong_value("a value");
    target = value;
  });
}

void Flags::option(FlagSpec option, std::vector<std::string>& target) {
  option.repeats = true;
  this->option(option, [&target](const std::string& value) { target.push_back(value); });
}

void Flags::choice(FlagSpec option, const std::vector<std::string>& words,
                   std::function<void(const std::string&)> take) {
  option.value = join(words, "|");
  this->option(option, [words, take = std::move(take)](const std::string& value) {
    if (std::find(words.begin(), words.end(), value) == words.end()) {
      throw_wrong_value("one of {}", join(words, ", "));
    }
    take(value);
  });
}

void Flags::exclusive(const std::vector<std::string>& names) {
  for (size_t i = 0; i < names.size(); ++i) {
    for (size_t k = 0; k < i; ++k) app_.get_option(names[i])->excludes(names[k]);
  }
}

void Flags::needs(const std::string& name, const std::string& other) {
  app_.get_option(name)->needs(other);
}

int to_int(const std::string& text, int least, int most) {
  const std::optional<int64_t> number = parse_integer(text);
  if (!number || *number < least || *number > most) {
    throw_wrong_value("a whole number from {} to {}", least, most);
  }
  return static_cast<int>(*number);
}

int64_t to_size(const std::string& text) {
  const std::optional<int64_t> bytes = parse_size(text);
  if (!bytes || *bytes == 0) throw_wrong_value("a size such as 512MiB or 5GB");
  return *bytes;
}

double to_non_negative(const std::string& text) {
  double number = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !(number >= 0)) {
    throw_wrong_value("a number from 0 up");
  }
  return number;
}

}  // namespace shardkit::cli
