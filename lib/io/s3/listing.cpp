#include "lib/io/s3/listing.hpp"

#include <algorithm>
#include <limits>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

S3Listing list_pages(const S3Client& client, const S3Path& folder, Query query, size_t enough) {
  const std::string prefix = folder.prefix();
  query.insert({{"list-type", "2"}, {"prefix", prefix}});
  const auto name_of_key = [&](std::string_view key) {
    return std::string(key.substr(std::min(prefix.size(), key.size())));
  };
  S3Listing listing;
  while (true) {
    pugi::xml_document document;
    const pugi::xml_node page = client.list({.path = folder, .is_listing = true, .query = query},
                                            "ListBucketResult", document);
    for (const pugi::xml_node object : page.children("Contents")) {
      std::string name = name_of_key(object.child_value("Key"));
      if (name.empty() || name.ends_with('/')) continue;
      const int64_t size = std::max<int64_t>(0, object.child("Size").text().as_llong());
      listing.objects.emplace_back(std::move(name),
                                   ObjectVersion{size, object.child_value("ETag")});
    }
    for (const pugi::xml_node inner : page.children("CommonPrefixes")) {
      const std::string name = name_of_key(inner.child_value("Prefix"));
      if (name.size() > 1) listing.folders.push_back(name.substr(0, name.size() - 1));
    }
    if (!page.child("IsTruncated").text().as_bool() || listing.objects.size() >= enough) {
      return listing;
    }
    const std::string next = page.child_value("NextContinuationToken");
    if (next.empty() || next == query["continuation-token"]) {
      throw_cannot_run("cannot list {}: the server's listing does not go on",
                       printable(folder.spelled()));
    }
    query["continuation-token"] = next;
  }
}

}  // namespace

S3Listing list_folder(const S3Client& client, const S3Path& folder) {
  return list_pages(client, folder, {{"delimiter", "/"}}, std::numeric_limits<size_t>::max());
}

std::vector<std::string> list_objects(const S3Client& client, const S3Path& folder, size_t enough) {
  std::vector<std::string> names;
  for (auto& [name, version] : list_pages(client, folder, {}, enough).objects) {
    names.push_back(std::move(name));
  }
  return names;
}

std::optional<ObjectVersion> look_at_object(const S3Client& client, const S3Path& path, Duty duty) {
  if (path.key.empty()) return std::nullopt;
  const HttpReply reply =
      client.send({.path = path, .method = "HEAD", .tolerated = {http::kNotFound}, .duty = duty});
  if (reply.status == http::kNotFound) return std::nullopt;
  return ObjectVersion{.size = parse_integer(reply.header("content-length")).value_or(0),
                       .etag = reply.header("etag"),
                       .run = reply.header(kRunHeader)};
}

}  // namespace shardkit
