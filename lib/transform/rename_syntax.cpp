#include "lib/transform/rename_syntax.hpp"

#include <fmt/format.h>

#include <cctype>
#include <regex>
#include <vector>

#include "lib/base/keys.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kCallout = "(?C)";

class PatternTranslator {
 public:
  explicit PatternTranslator(std::string_view pattern) : rest_(pattern) {}

  std::string run() && {
    while (!rest_.empty()) {
      if (const size_t length = quantifier_length(); length > 0) {
        add_quantifier(length);
      } else {
        add_item();
      }
    }
    return std::move(out_);
  }

 private:
  void copy(size_t length) {
    const std::string_view part = rest_.substr(0, length);
    out_ += part;
    rest_.remove_prefix(part.size());
  }

  bool replace(std::string_view from, std::string_view to) {
    if (!rest_.starts_with(from)) return false;
    out_ += to;
    rest_.remove_prefix(from.size());
    return true;
  }

  /// The length of the quantifier that comes next, with the `?` that makes it lazy, or 0.
  [[nodiscard]] size_t quantifier_length() const {
    size_t length = 0;
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?') {
      length = 1;
    } else if (rest_[0] == '{') {
      const size_t end = rest_.find_first_not_of("0123456789,", 1);
      if (end == std::string_view::npos || rest_[end] != '}') return 0;
      length = end + 1;
    } else {
      return 0;
    }
    return rest_.substr(length).starts_with('?') ? length + 1 : length;
  }

  void add_quantifier(size_t length) {
    // To std::regex, a++ repeats a+. To PCRE2 it would be a repeat that gives nothing back.
    if (follows_quantifier_) {
      out_.insert(item_start_, "(?:");
      out_ += ')';
    }
    copy(length);
    out_ += kCallout;
    follows_quantifier_ = true;
  }

  void add_item() {
    follows_quantifier_ = false;
    item_start_ = out_.size();
    switch (rest_[0]) {
      case '\\': add_escape(); break;
      case '[': add_class(); break;
      case '|':
        copy(1);
        out_ += kCallout;
        break;
      case '(':
        group_starts_.push_back(item_start_);
        copy(rest_.starts_with("(?") ? 2 : 1);
        break;
      case ')':
        if (!group_starts_.empty()) {
          item_start_ = group_starts_.back();
          group_starts_.pop_back();
        }
        copy(1);
        break;
      default: copy(1);
    }
  }

  /// A letter that has no meaning after a backslash in ECMAScript stands for itself.
  void add_escape() {
    if (replace("\\v", "\\x0b")) return;
    constexpr std::string_view kMeaningful = "bBcdDfnrsStuwWx";
    const bool escapes_letter = rest_.size() > 1 && is_letter(rest_[1]);
    if (escapes_letter && kMeaningful.find(rest_[1]) == std::string_view::npos) {
      rest_.remove_prefix(1);
      copy(1);
    } else {
      copy(2);
    }
  }

  void add_class() {
    copy(rest_.starts_with("[^") ? 2 : 1);
    // PCRE2 takes a class such as [.a.] for a misplaced POSIX name.
    if (rest_.find_first_of(".:=") == 0) out_ += '\\';
    while (!rest_.empty() && rest_[0] != ']') {
      if (rest_[0] == '\\') {
        add_escape();
      } else if (rest_.starts_with("[:")) {
        add_named_class();
      } else if (rest_.starts_with("[.") || rest_.starts_with("[=")) {
        add_named_character();
      } else {
        copy(1);
      }
    }
    copy(1);
  }

  void add_named_class() {
    if (replace("[:d:]", "\\d") || replace("[:s:]", "\\s") || replace("[:w:]", "\\w")) return;
    const size_t end = rest_.find(":]");
    copy(end == std::string_view::npos ? 1 : end + 2);
  }

  /// PCRE2 knows neither [.period.], which is one character, nor [=a=], which is both its cases.
  void add_named_character() {
    const char mark = rest_[1];
    const size_t end = rest_.find(std::string{mark, ']'}, 2);
    const std::string_view name = end == std::string_view::npos ? "" : rest_.substr(2, end - 2);
    const std::string found =
        std::regex_traits<char>().lookup_collatename(name.begin(), name.end());
    if (found.empty()) {
      copy(1);
      return;
    }
    const int character = static_cast<unsigned char>(found[0]);
    if (mark == '.') {
      out_ += fmt::format("\\x{:02x}", character);
    } else {
      out_ += fmt::format("\\x{:02x}\\x{:02x}", std::tolower(character), std::toupper(character));
    }
    rest_.remove_prefix(end + 2);
  }

  std::string_view rest_;
  std::string out_;
  /// Where in `out_` the character, class or group starts that a quantifier would repeat.
  size_t item_start_ = 0;
  std::vector<size_t> group_starts_;
  bool follows_quantifier_ = false;
};

}  // namespace

std::string to_pcre2_syntax(std::string_view pattern) { return PatternTranslator(pattern).run(); }

}  // namespace shardkit
