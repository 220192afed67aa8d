#pragma once

#include <memory>
#include <string>
#include <string_view>

struct SHA256state_st;

namespace shardkit {

class Sha256 {
 public:
  Sha256();
  Sha256(const Sha256&) = delete;
  Sha256& operator=(const Sha256&) = delete;
  ~Sha256();

  void add(std::string_view bytes);

  /// Returns the digest in lower-case hex. Nothing may be added afterwards.
  [[nodiscard]] std::string finish();

 private:
  std::unique_ptr<SHA256state_st> state_;
};

}  // namespace shardkit
