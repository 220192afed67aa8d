/// Some frameworks keep an optimizer in a form that only they load. Its portable form is the one
/// that PyTorch's get_state_dict() gives: each parameter has all its state under its name, each
/// setting of a group has a key, and a group lists the names of its parameters.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// A reason why a job that loads the form may not go on as the saved one would have.
struct OptimizerDoubt {
  std::string reason;
  /// The doubt is gone once the user has left out each of these keys, or has given it a value.
  std::vector<std::string> keys;
};

struct PortableForm {
  StateDict state_dict;
  /// For each new key that was made of a stored entry, the key of that entry.
  std::map<std::string, std::string> originals;
  std::vector<OptimizerDoubt> doubts;
};

}  // namespace shardkit
