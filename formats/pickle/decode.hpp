/// The one pickle decoder, which serves indexes, records and whole torch.save files. It calls
/// nothing that a pickle names, so a hostile file cannot run code.
#pragma once

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// Lets a reader take the objects that come by the million into its own flat arrays while they are
/// decoded. Their nodes are then used again, so an index never exists as a whole graph.
class Condenser {
 public:
  virtual ~Condenser() = default;

  /// The decoder calls this with each finished object that nothing else can point into. Returns the
  /// number of the Kind::token that is to stand for the object, or kDeclined. The object's nodes
  /// are valid only during the call.
  virtual int64_t condense(Value object) = 0;

  /// Stands in for an empty std::optional, which would be returned through memory and cost a tenth
  /// of the decoder's time.
  static constexpr int64_t kDeclined = -1;
};

struct Decoded {
  Value root;
  std::vector<Value> globals;  ///< Every class and function that the pickle names.
};

/// Decodes protocols 0 to 5 in linear time and space, calling nothing. `bytes` must outlive the
/// values. Throws Fault.
Decoded decode(std::string_view bytes, Document& document, Condenser* condenser = nullptr,
               int threads = 1);

/// As decode(), but frees the pages of `bytes` as it goes. Only the strings that the values point
/// to stay readable.
Decoded decode_consuming(std::span<char> bytes, Document& document, Condenser* condenser,
                         int threads);

}  // namespace shardkit::pickle
