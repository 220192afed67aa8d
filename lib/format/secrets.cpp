#include "lib/format/secrets.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/io/store.hpp"
#include "lib/read/previews.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";

/// "x_api_key" for "X-Api-Key", "--x-api-key" and "xApiKey".
std::string in_snake_case(std::string_view name) {
  std::string words;
  for (size_t i = 0; i < name.size(); ++i) {
    const bool is_sign = !is_letter(name[i]) && !is_digit(name[i]);
    const bool is_hump =
        i > 0 && name[i] >= 'A' && name[i] <= 'Z' && name[i - 1] >= 'a' && name[i - 1] <= 'z';
    if ((is_sign || is_hump) && !words.empty() && words.back() != '_') words += '_';
    if (!is_sign) words += name[i];
  }
  // A job may number its keys, as in "api_key_2".
  words.resize(words.find_last_not_of("_0123456789") + 1);
  return lower_case(words);
}

bool is_in_list(WordList list, std::string_view words) {
  // No pattern is this long, and the time of a match grows with the square of the length.
  constexpr size_t kMostBytes = 128;
  const Name name(words.substr(words.size() - std::min(words.size(), kMostBytes)));
  return std::ranges::any_of(frameworks().words(list),
                             [&](const std::string& pattern) { return name.matches(pattern); });
}

size_t first_of(std::string_view text, std::string_view letters, size_t from) {
  return std::min(text.find_first_of(letters, from), text.size());
}

size_t first_not_of(std::string_view text, std::string_view letters, size_t from) {
  return std::min(text.find_first_not_of(letters, from), text.size());
}

/// The position of the quote that closes the one at `open`, or else the end of the text.
size_t closing_quote(std::string_view text, size_t open) {
  size_t at = open + 1;
  while (at < text.size() && text[at] != text[open]) at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

std::string mask_url_passwords(std::string_view text) {
  constexpr std::string_view kAfterScheme = "://";
  std::string masked;
  for (size_t at = text.find(kAfterScheme); at != text.npos; at = text.find(kAfterScheme)) {
    const bool is_web =
        text.substr(0, at).ends_with("http") || text.substr(0, at).ends_with("https");
    masked += text.substr(0, at + kAfterScheme.size());
    text.remove_prefix(at + kAfterScheme.size());
    const size_t login_end = text.substr(0, first_of(text, "/\"' \t\r\n", 0)).rfind('@');
    if (login_end == text.npos) continue;
    const size_t colon = text.substr(0, login_end).find(':');
    // Git's hosts take a token in the place of the user's name.
    if (colon == text.npos && !is_web) continue;
    masked.append(text.substr(0, colon == text.npos ? 0 : colon + 1)).append(kSecretMask);
    text.remove_prefix(login_end);
  }
  return masked.append(text);
}

/// The value that free text gives to the name which ends at `at`; empty if it gives none.
std::string_view value_after_name(std::string_view text, size_t at, bool is_flag) {
  const size_t sign = first_not_of(text, " \t", first_not_of(text, "\"'", at));
  const bool has_sign = sign < text.size() && (text[sign] == '=' || text[sign] == ':');
  if (text.substr(sign).starts_with("==")) return {};
  if (!has_sign && !(is_flag && sign > at)) return {};
  const size_t begin = has_sign ? first_not_of(text, " \t", sign + 1) : sign;
  if (begin == text.size() || text.substr(begin).starts_with("--")) return {};
  if (text[begin] == '"' || text[begin] == '\'') {
    return text.substr(begin + 1, closing_quote(text, begin) - begin - 1);
  }
  // A header or a line of YAML has spaces in its value, as in "Authorization: Bearer X".
  const bool fills_line = has_sign && text[sign] == ':';
  const std::string_view value =
      text.substr(begin, first_of(text, fills_line ? "\r\n" : kBlanks, begin) - begin);
  constexpr std::array<std::string_view, 4> kNoSecrets = {"none", "null", "true", "false"};
  const std::string first_word = lower_case(value.substr(0, first_of(value, ",)} ", 0)));
  return std::ranges::count(kNoSecrets, first_word) > 0 ? std::string_view() : value;
}

bool is_part_of_name(char letter) {
  return is_letter(letter) || is_digit(letter) || letter == '_' || letter == '-' || letter == '.';
}

/// A config may well call a word of the vocabulary, such as "<image>" or "[CLS]", its "token".
bool is_special_token(std::string_view text) {
  return (text.starts_with('<') && text.ends_with('>')) ||
         (text.starts_with('[') && text.ends_with(']'));
}

/// A secret that free text gives to a name.
struct NamedSecret {
  std::string_view name;
  std::string_view value;
  char before = ' ';  ///< The character before the name.

  [[nodiscard]] bool is_in_url() const { return before == '?' || before == '&'; }
};

/// Whether the name at `begin` is a word of a sentence, as in "Predict the next token: ...".
bool is_in_sentence(std::string_view text, size_t begin, size_t end) {
  return begin >= 2 && text[begin - 1] == ' ' && is_letter(text[begin - 2]) &&
         text.substr(end).starts_with(':') &&
         std::ranges::all_of(text.substr(begin, end - begin), is_letter);
}

std::vector<NamedSecret> find_named_secrets(std::string_view text) {
  std::vector<NamedSecret> secrets;
  for (size_t at = 0; at < text.size();) {
    const size_t begin = at;
    size_t end = at;
    while (end < text.size() && is_part_of_name(text[end])) ++end;
    at = std::max(end, at + 1);
    const size_t next = first_not_of(text, "\"' \t", end);
    NamedSecret secret{text.substr(begin, end - begin), {}, begin > 0 ? text[begin - 1] : ' '};
    const bool is_flag = secret.name.starts_with('-');
    const bool has_sign = next < text.size() && (text[next] == '=' || text[next] == ':');
    if (secret.name.empty() || !(is_flag || has_sign) || is_in_sentence(text, begin, end) ||
        !names_a_secret(secret.name)) {
      continue;
    }
    secret.value = value_after_name(text, end, is_flag);
    if (secret.is_in_url()) secret.value = secret.value.substr(0, secret.value.find('&'));
    if (secret.value.empty()) continue;
    at = static_cast<size_t>(secret.value.data() - text.data()) + secret.value.size();
    secrets.push_back(secret);
  }
  return secrets;
}

/// `secrets` lie in `text`, in order. The passwords of its URLs are masked too.
std::string with_masks(std::string_view text, std::span<const NamedSecret> secrets) {
  std::string masked;
  size_t copied = 0;
  for (const NamedSecret& secret : secrets) {
    const auto begin = static_cast<size_t>(secret.value.data() - text.data());
    masked.append(text.substr(copied, begin - copied)).append(kSecretMask);
    copied = begin + secret.value.size();
  }
  return mask_url_passwords(masked.append(text.substr(copied)));
}

/// A config's string may be a prompt or a template that the model needs as it is. So only flags,
/// environment variables and the parts of URLs are masked in it.
std::string mask_setting(std::string_view text) {
  std::vector<NamedSecret> secrets = find_named_secrets(text);
  std::erase_if(secrets, [](const NamedSecret& secret) {
    const bool is_variable =
        secret.name.find('_') != std::string_view::npos &&
        std::ranges::none_of(secret.name, [](char letter) { return letter >= 'a'; });
    return !secret.name.starts_with("--") && !is_variable && !secret.is_in_url();
  });
  return with_masks(text, secrets);
}

}  // namespace

bool names_a_secret(std::string_view key) {
  std::string previous;
  for (const std::string& name : split(key, '.')) {
    const std::string words = in_snake_case(name);
    if (is_in_list(WordList::holds_words, words)) return false;
    if (is_in_list(WordList::secret, words)) return true;
    if (!previous.empty() && is_in_list(WordList::secret, previous.append("_").append(words))) {
      return true;
    }
    previous = words;
  }
  return false;
}

bool is_file_of_secrets(const std::string& path) {
  const std::string name = name_of(path);
  return names_a_secret(name.substr(0, name.rfind('.')));
}

bool spells_out_secret(std::string_view code) {
  constexpr size_t kShortestKey = 8;
  return std::ranges::any_of(find_named_secrets(code), [&](const NamedSecret& secret) {
    const char opening = code[static_cast<size_t>(secret.value.data() - code.data()) - 1];
    return (opening == '"' || opening == '\'') && secret.value.size() >= kShortestKey &&
           !is_special_token(secret.value) && secret.value.find(' ') == std::string_view::npos;
  });
}

std::string mask_secrets_in(std::string_view text) {
  return with_masks(text, find_named_secrets(text));
}

std::vector<std::string> remove_secrets(std::string& json) {
  constexpr std::string_view kMarks = "{}[]\"";
  const std::string_view text = json;
  std::vector<std::string> changed;
  // For each open object or array, the key of its latest value. Two stand for the top.
  std::vector<std::string> keys(2);
  std::string kept;
  size_t copied = 0;
  size_t depth = 0;
  bool follows_flag = false;
  for (size_t at = first_of(text, kMarks, 0); at < text.size();
       at = first_of(text, kMarks, at + 1)) {
    if (text[at] == '{' || text[at] == '[') ++depth;
    if ((text[at] == '}' || text[at] == ']') && depth > 0) --depth;
    // Python loads nothing that is nested deeper, and the keys would fill the memory.
    keys.resize(2 + std::min<size_t>(depth, limits::kNesting), std::string(keys.back()));
    const bool is_value_of_flag = std::exchange(follows_flag, false);
    if (text[at] != '"') continue;
    const size_t begin = at;
    at = closing_quote(text, begin);
    const std::string_view content = text.substr(begin + 1, at - begin - 1);
    const size_t next = first_not_of(text, kBlanks, at + 1);
    if (next < text.size() && text[next] == ':') {
      const std::string& outer = keys[keys.size() - 2];
      keys.back() = shorten((outer.empty() ? "" : outer + ".").append(content), limits::kKeyBytes);
      continue;
    }
    if (content.empty() || is_special_token(content)) continue;
    const bool is_flag = content.starts_with("--");
    follows_flag =
        is_flag && content.find_first_of("= ") == content.npos && names_a_secret(content);
    const bool is_secret = (is_value_of_flag && !is_flag) || names_a_secret(keys.back());
    const std::string value = is_secret ? "null" : '"' + mask_setting(content) + '"';
    if (value != "null" && value.compare(1, value.size() - 2, content) == 0) continue;
    kept.append(text.substr(copied, begin - copied)).append(value);
    copied = std::min(at + 1, text.size());
    if (changed.empty() || changed.back() != keys.back()) changed.push_back(keys.back());
  }
  if (!changed.empty()) json = kept.append(text.substr(copied));
  return changed;
}

}  // namespace shardkit
