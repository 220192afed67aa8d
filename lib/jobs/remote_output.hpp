#pragma once

#include "lib/jobs/output.hpp"

namespace shardkit {

/// An output in an object store. It is uploaded under a lease, and its uploads are completed at the
/// end.
class RemoteOutput final : public Output {
 public:
  RemoteOutput(std::string url, bool force, Runtime runtime);

  void add_source(const StateDict& source) override;
  void add_source_folder(const std::string& path) override;
  void require_apart_from(const std::string& path) override;
  void stage(Findings& /*warnings*/) override { will_write_ = true; }
  [[nodiscard]] const Runtime& runtime() const override { return runtime_; }
  void require_room_for(std::span<const OutputFile> files) override;
  [[nodiscard]] SinkFiles create(const std::string& folder, std::span<const OutputFile> files,
                                 int64_t expected_bytes) override {
    return sink_->create(folder, files, expected_bytes);
  }
  void hand_over() override { sink_->hand_over(); }
  void commit(std::span<const OutputFile> files) override;

 private:
  [[nodiscard]] bool must_replace_object() const;

  std::string url_;
  bool force_;
  bool will_write_ = false;
  Runtime runtime_;
  std::unique_ptr<RemoteSink> sink_;
};

}  // namespace shardkit
