#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hub/repository.h"

namespace bitsmith {

// One model's part of the shared cache: blobs/HASH, refs/REVISION and snapshots/COMMIT/FILE, which links to a blob.
class ModelCache {
 public:
  ModelCache(const HubSettings& settings, const std::string& name);

  fs::path snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }
  // The snapshot that `revision` led to last time. It may hold only some of the files.
  std::optional<fs::path> find_snapshot(const std::string& revision) const;
  void record_revision(const std::string& revision, const std::string& commit) const;

  // Where a whole copy of the file lies, if there is one.
  std::optional<fs::path> find_file(const std::string& commit, const RemoteFile& file) const;
  int64_t missing_bytes(const std::string& commit, const RemoteFile& file) const;
  int64_t free_bytes() const;

  // Puts the file in the snapshot, asking `download` for the bytes that are missing. Other threads and processes,
  // Hugging Face's client among them, may do the same at once.
  void add_file(const std::string& commit, const RemoteFile& file,
                FunctionRef<void(ByteRange, BodySink)> download) const;

 private:
  fs::path blob(const RemoteFile& file) const { return root_ / "blobs" / file.hash; }
  // HASH.incomplete and HASH.WRITER.incomplete, the longest first.
  std::vector<fs::path> partial_blobs(const RemoteFile& file) const;
  fs::path private_path(const RemoteFile& file) const;
  File open_lock(const std::string& name) const;
  void download_blob(const RemoteFile& file, bool alone, FunctionRef<void(ByteRange, BodySink)> download) const;
  void link_blob(const RemoteFile& file, const fs::path& link, bool fresh) const;

  std::string name_;
  fs::path root_, locks_;
  bool links_;
};

}  // namespace bitsmith
