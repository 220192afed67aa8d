#include "lib/io/s3/multipart.hpp"

#include <algorithm>
#include <sstream>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

std::string list_of_parts(const Upload& upload, bool has_crcs) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  for (int64_t expected = 0; const SentPart& part : upload.parts) {
    // S3 would join the parts around a gap without a word.
    if (part.number != expected++) throw std::logic_error("an upload lacks a part");
    pugi::xml_node node = root.append_child("Part");
    node.append_child("PartNumber").text() = static_cast<int>(part.number + 1);
    node.append_child("ETag").text() = part.etag.c_str();
    if (has_crcs) node.append_child("ChecksumCRC32").text() = part.checksum.c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return std::move(text).str();
}

}  // namespace

void begin_upload(const S3Client& client, Upload& upload) {
  S3Request request{.path = upload.path,
                    .method = "POST",
                    .query = {{"uploads", ""}},
                    .headers = {{kWriterHeader, upload.writer_id}},
                    .duty = Duty::ends_its_attempt};
  if (!client.settings().sends_md5) request.headers["x-amz-checksum-algorithm"] = "CRC32";
  upload.may_have_twins = true;
  const HttpReply reply = client.send(request);
  pugi::xml_document document;
  document.load_string(reply.body.c_str());
  upload.id = document.child("InitiateMultipartUploadResult").child_value("UploadId");
  if (upload.id.empty()) {
    throw_cannot_run("cannot write {}: the server began no upload",
                     printable(upload.path.spelled()));
  }
  upload.may_have_twins = reply.was_repeated;
}

SentPart send_part(const S3Client& client, const Upload& upload, int64_t number,
                   const Readable& bytes) {
  const http::Headers::value_type checksum = client.checksum_header(bytes);
  const HttpReply reply =
      client.send({.path = upload.path,
                   .method = "PUT",
                   .query = {{"partNumber", std::to_string(number + 1)}, {"uploadId", upload.id}},
                   .headers = {checksum},
                   .body = &bytes});
  return {number, bytes.size(), reply.header("etag"), checksum.second};
}

void complete_upload(const S3Client& client, Upload& upload) {
  std::ranges::sort(upload.parts, {}, &SentPart::number);
  const MemoryBytes body(list_of_parts(upload, !client.settings().sends_md5));
  S3Request request{.path = upload.path,
                    .method = "POST",
                    .query = {{"uploadId", upload.id}},
                    .headers = {{"content-type", "application/xml"}},
                    .body = &body,
                    .tolerated = {http::kNotFound, http::kPreconditionFailed},
                    .duty = Duty::ends_its_attempt};
  if (!upload.replaces) request.headers["if-none-match"] = "*";
  upload.may_be_complete = true;
  const HttpReply reply = client.send(request);
  if (reply.status == http::kOk) return;
  // An attempt whose reply was lost may have made the object, and used the upload up.
  const std::optional<ObjectVersion> object = look_at_object(client, upload.path);
  if (object && object->writer_id == upload.writer_id) return;
  upload.may_be_complete = false;
  throw_cannot_run("cannot write {}: {}", printable(upload.path.spelled()),
                   reply.status == http::kNotFound
                       ? "its upload was aborted, by another run or by the bucket's rules"
                       : "another run or program has put an object there meanwhile");
}

void abort_upload(const S3Client& client, const S3Path& path, const std::string& id, Duty duty) {
  client.send({.path = path,
               .method = "DELETE",
               .query = {{"uploadId", id}},
               .tolerated = {http::kNotFound},
               .duty = duty});
}

void abort_other_uploads(const S3Client& client, const S3Path& path, const std::string& kept,
                         Duty duty) {
  // MinIO lists only the uploads to exactly the key that it is given as the prefix.
  pugi::xml_document document;
  const pugi::xml_node found = client.list({.path = path,
                                            .is_listing = true,
                                            .query = {{"prefix", path.key}, {"uploads", ""}},
                                            .tolerated = {http::kForbidden},
                                            .duty = duty},
                                           "ListMultipartUploadsResult", document);
  for (const pugi::xml_node upload : found.children("Upload")) {
    const std::string id = upload.child_value("UploadId");
    if (upload.child_value("Key") == path.key && id != kept) abort_upload(client, path, id, duty);
  }
}

}  // namespace shardkit
