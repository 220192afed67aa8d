#include "lib/io/s3/profile.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "lib/base/text.hpp"
#include "lib/io/file.hpp"

namespace shardkit {
namespace {

/// By what stands between the brackets.
using Sections = std::vector<std::pair<std::string, AwsSettings>>;

/// The lines that are indented beneath a setting with no value are nested in it.
Sections read_sections(const std::string& path) {
  if (access(path.c_str(), F_OK) != 0) return {};
  const std::string text = read_text_file(path);
  if (text.find('\0') != std::string::npos) {
    throw_cannot_run("{} is not UTF-8 text; save it in that encoding", printable(path));
  }
  Sections sections;
  std::string outer;
  size_t outer_indent = 0;
  for (const std::string& whole : split(without_byte_order_mark(text), '\n')) {
    const std::string_view line = without_outer_blanks(whole);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    const size_t indent = whole.find_first_not_of(" \t");
    const size_t divider = line.find_first_of("=:");
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
      sections.emplace_back(without_outer_blanks(line.substr(1, line.rfind(']') - 1)),
                            AwsSettings());
      outer.clear();
      continue;
    }
    if (sections.empty() || divider == std::string_view::npos) continue;
    const bool is_nested = !outer.empty() && indent > outer_indent;
    const std::string name = lower_case(without_outer_blanks(line.substr(0, divider)));
    const std::string_view value = without_outer_blanks(line.substr(divider + 1));
    sections.back().second[is_nested ? fmt::format("{}.{}", outer, name) : name] = value;
    if (is_nested) continue;
    outer = value.empty() ? name : "";
    outer_indent = indent;
  }
  return sections;
}

std::optional<AwsSettings> find_section(const Sections& sections, const std::string& kind,
                                        const std::string& name) {
  std::optional<AwsSettings> found;
  for (const auto& [title, settings] : sections) {
    const bool is_bare = kind.empty() || (kind == "profile" && name == "default");
    if ((is_bare && title == name) || split_words(title) == std::vector{kind, name}) {
      found = settings;
    }
  }
  return found;
}

std::string file_path(const char* variable, const char* name) {
  std::string path = first_variable({variable});
  if (path.empty()) path = fmt::format("~/.aws/{}", name);
  return path.starts_with("~/") ? first_variable({"HOME"}) + path.substr(1) : path;
}

}  // namespace

std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

std::vector<std::string> split_words(std::string_view line) {
  std::vector<std::string> words;
  bool is_in_word = false;
  char open_quote = '\0';
  for (size_t i = 0; i < line.size(); ++i) {
    const char letter = line[i];
    if (open_quote == '\0' && (letter == ' ' || letter == '\t')) {
      is_in_word = false;
      continue;
    }
    if (!is_in_word) words.emplace_back();
    is_in_word = true;
    const char next = i + 1 < line.size() ? line[i + 1] : '\0';
    const bool can_escape =
        open_quote == '\0' ? next != '\0' : open_quote == '"' && (next == '"' || next == '\\');
    if (letter == '\\' && can_escape) {
      words.back() += line[++i];
    } else if (letter == open_quote) {
      open_quote = '\0';
    } else if (open_quote == '\0' && (letter == '"' || letter == '\'')) {
      open_quote = letter;
    } else {
      words.back() += letter;
    }
  }
  if (open_quote != '\0') words.clear();
  return words;
}

std::string AwsProfile::get(const std::string& setting,
                            std::initializer_list<const char*> variables) const {
  std::string value = first_variable(variables);
  const auto found = settings.find(setting);
  return value.empty() && found != settings.end() ? found->second : value;
}

AwsProfile read_aws_profile() {
  AwsProfile profile{.name = first_variable({"AWS_DEFAULT_PROFILE", "AWS_PROFILE"})};
  if (profile.name.empty()) profile.name = "default";
  const std::string credentials_file = file_path("AWS_SHARED_CREDENTIALS_FILE", "credentials");
  const std::string config_file = file_path("AWS_CONFIG_FILE", "config");
  const Sections config = read_sections(config_file);
  std::optional<AwsSettings> in_credentials =
      find_section(read_sections(credentials_file), "", profile.name);
  std::optional<AwsSettings> in_config = find_section(config, "profile", profile.name);
  if (!in_credentials && !in_config && profile.name != "default") {
    throw_cannot_run("AWS_PROFILE names {}, which is not in {} or {}", quote(profile.name),
                     printable(credentials_file), printable(config_file));
  }
  if (in_credentials) profile.settings = std::move(*in_credentials);
  profile.has_keys_in_credentials_file = profile.settings.contains("aws_access_key_id");
  if (in_config) profile.settings.merge(*in_config);

  const std::string services = profile.get("services");
  if (services.empty()) return profile;
  profile.services = find_section(config, "services", services).value_or(AwsSettings());
  if (profile.services.empty()) {
    throw_cannot_run("the AWS profile {} names the services {}, which are not in {}",
                     quote(profile.name), quote(services), printable(config_file));
  }
  return profile;
}

}  // namespace shardkit
