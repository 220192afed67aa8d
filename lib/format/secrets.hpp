/// Tokens and passwords that a job saved among its settings. They are known by their names, which
/// the profiles list.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

/// Whether the text under this key is a secret. Any of the names between its dots may say so, or
/// two neighbours together, as in "wandb.key".
[[nodiscard]] bool names_a_secret(std::string_view key);

/// Whether the file's name says that it holds secrets, as "credentials.json" does.
[[nodiscard]] bool is_file_of_secrets(const std::string& path);

/// Whether source code has a secret in quotes, as in `login(token="...")`.
[[nodiscard]] bool spells_out_secret(std::string_view code);

/// `text` with kSecretMask for each secret that it names, as in "--api-key X", "HF_TOKEN=X" or
/// "password: 'X'", and for the password of each URL.
[[nodiscard]] std::string mask_secrets_in(std::string_view text);

/// Puts null for each secret in the JSON text, and masks those in its URLs and command lines. No
/// other byte changes, and the text need not be valid. Returns the keys of the values that it
/// changed.
std::vector<std::string> remove_secrets(std::string& json);

}  // namespace shardkit
