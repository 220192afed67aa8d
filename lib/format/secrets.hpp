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

/// `text` with kSecretMask for each secret that it names, as in "--api-key X", "HF_TOKEN=X" or
/// "password: 'X'", and for the password of each URL.
[[nodiscard]] std::string mask_secrets_in(std::string_view text);

/// Puts null for each secret in the JSON text, and masks the passwords of its URLs. No other byte
/// changes, and the text need not be valid. Returns the keys of the values that it changed.
std::vector<std::string> remove_secrets(std::string& json);

}  // namespace shardkit
