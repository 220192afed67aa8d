/// The AWS config and credentials files, read as botocore reads them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace shardkit {

/// A setting that is nested under another is called "outer.inner".
using AwsSettings = std::map<std::string, std::string>;

struct AwsProfile {
  std::string name;
  /// Those of both files, where the credentials file wins.
  AwsSettings settings;
  /// Those of the [services] section that the profile names.
  AwsSettings services;
  bool has_keys_in_credentials_file = false;

  /// The first of `variables` that is set, or else the setting, or else nothing.
  [[nodiscard]] std::string get(const std::string& setting,
                                std::initializer_list<const char*> variables = {}) const;
};

/// The profile that the environment names. Throws Error, which never holds a line of the files.
[[nodiscard]] AwsProfile read_aws_profile();

/// The value of the first that is set and not empty.
[[nodiscard]] std::string first_variable(std::initializer_list<const char*> names);

/// The words of a line as a shell would split it, with nothing expanded. None if a quote is open.
[[nodiscard]] std::vector<std::string> split_words(std::string_view line);

}  // namespace shardkit
