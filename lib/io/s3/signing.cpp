#include "lib/io/s3/signing.hpp"

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <algorithm>
#include <array>
#include <functional>

#include "lib/base/bytes.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

using Digest = std::vector<unsigned char>;

Digest hmac(const Digest& key, const std::string& text) {
  Digest digest(EVP_MAX_MD_SIZE);
  unsigned size = 0;
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(), &size);
  digest.resize(size);
  return digest;
}

std::string sha256_hex(std::string_view text) {
  Sha256 hash;
  hash.add(text);
  return hash.finish();
}

std::string base64(const Digest& bytes) {
  Digest text(2 * bytes.size() + 4);
  const int size = EVP_EncodeBlock(text.data(), bytes.data(), static_cast<int>(bytes.size()));
  return {text.begin(), text.begin() + size};
}

void for_each_block_of(const Readable& body, const std::function<void(std::string_view)>& take) {
  constexpr int64_t kBlockBytes = 256 * kKiB;
  Buffer buffer;
  for (int64_t done = 0; done < body.size(); done += kBlockBytes) {
    take(body.peek(done, buffer.get(std::min(kBlockBytes, body.size() - done))));
  }
}

}  // namespace

std::string query_text(const Query& query) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : query) {
    pairs.push_back(name + "=" + uri_encode(value, /*keep_slashes=*/false));
  }
  return join(pairs, "&");
}

void sign(HttpRequest& request, const Credentials& credentials, const std::string& region,
          std::time_t now) {
  const std::string& url = request.url;
  const size_t host_begin = url.find("://") + 3;
  const size_t path_begin = url.find('/', host_begin);
  const size_t path_end = std::min(url.find('?'), url.size());
  std::tm utc{};
  gmtime_r(&now, &utc);
  const std::string moment = fmt::format("{:%Y%m%dT%H%M%SZ}", utc);
  const std::string payload = request.body != nullptr ? "UNSIGNED-PAYLOAD" : sha256_hex("");

  http::Headers& headers = request.headers;
  headers["host"] = url.substr(host_begin, path_begin - host_begin);
  headers["x-amz-date"] = moment;
  headers["x-amz-content-sha256"] = payload;
  if (!credentials.session_token.empty()) {
    headers["x-amz-security-token"] = credentials.session_token;
  }
  std::string lines;
  std::vector<std::string> names;
  for (const auto& [name, value] : headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names.push_back(name);
  }
  const std::string canonical = fmt::format(
      "{}\n{}\n{}\n{}\n{}\n{}", request.method, url.substr(path_begin, path_end - path_begin),
      url.substr(std::min(path_end + 1, url.size())), lines, join(names, ";"), payload);

  const std::array<std::string, 4> scope = {moment.substr(0, moment.find('T')), region, "s3",
                                            "aws4_request"};
  const std::string secret = "AWS4" + credentials.secret_key;
  Digest key(secret.begin(), secret.end());
  for (const std::string& step : scope) key = hmac(key, step);
  const Digest signature = hmac(key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", moment,
                                                 join(scope, "/"), sha256_hex(canonical)));
  headers["authorization"] = fmt::format(
      "AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={:02x}",
      credentials.access_key, join(scope, "/"), join(names, ";"), fmt::join(signature, ""));
}

std::string crc32_checksum(const Readable& body) {
  uint32_t crc = 0;
  for_each_block_of(body, [&](std::string_view block) { crc = crc_of(block, crc); });
  std::string little_endian;
  append(little_endian, crc);
  return base64(Digest(little_endian.rbegin(), little_endian.rend()));
}

std::string md5_checksum(const Readable& body) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!state || EVP_DigestInit(state.get(), EVP_md5()) != 1) {
    throw_cannot_run("this system's OpenSSL offers no MD5; unset request_checksum_calculation");
  }
  for_each_block_of(body, [&](std::string_view block) {
    EVP_DigestUpdate(state.get(), block.data(), block.size());
  });
  Digest digest(EVP_MD_size(EVP_md5()));
  EVP_DigestFinal(state.get(), digest.data(), nullptr);
  return base64(digest);
}

}  // namespace shardkit
