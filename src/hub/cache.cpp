#include "hub/cache.h"

#include <openssl/evp.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"

namespace bitsmith {

namespace {

// -1 if there is no such file.
int64_t size_on_disk(const fs::path& path) {
  std::error_code absent;
  const auto size = fs::file_size(path, absent);
  return absent ? -1 : static_cast<int64_t>(size);
}

void make_cache_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    fail(ErrorKind::kIo, "cannot make {}: {}; set HF_HOME to a folder that can be written", folder.string(),
         error.message());
  }
}

bool matches_hash(const File& copy, const RemoteFile& file) {
  const bool git_blob = file.hash.size() == 40;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(context.get(), git_blob ? EVP_sha1() : EVP_sha256(), nullptr);
  if (git_blob) {
    const std::string prefix = fmt::format("blob {}", file.size);
    EVP_DigestUpdate(context.get(), prefix.c_str(), prefix.size() + 1);
  }
  std::vector<char> block(1 << 20);
  for (int64_t offset = 0; offset < file.size; offset += std::ssize(block)) {
    check_interrupt();
    const int64_t count = std::min<int64_t>(std::ssize(block), file.size - offset);
    copy.read_at(offset, block.data(), count);
    EVP_DigestUpdate(context.get(), block.data(), count);
  }
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned length = 0;
  EVP_DigestFinal_ex(context.get(), digest, &length);
  std::string hash;
  for (unsigned i = 0; i < length; ++i) hash += fmt::format("{:02x}", digest[i]);
  return hash == file.hash;
}

std::string cache_folder_name(std::string name) { return "models--" + name.replace(name.find('/'), 1, "--"); }

}  // namespace

ModelCache::ModelCache(const fs::path& cache, const std::string& name)
    : name_(name), root_(cache / cache_folder_name(name)), locks_(cache / ".locks" / cache_folder_name(name)) {}

std::optional<fs::path> ModelCache::find_snapshot(const std::string& revision) const {
  const fs::path reference = root_ / "refs" / revision;
  const std::string commit = size_on_disk(reference) == 40 ? read_file(reference, 40) : revision;
  if (!is_commit(commit) || size_on_disk(snapshot(commit) / "config.json") < 0) return std::nullopt;
  for (const fs::directory_entry& entry : fs::directory_iterator(snapshot(commit))) {
    if (entry.path().extension() == ".safetensors") return snapshot(commit);
  }
  return std::nullopt;
}

void ModelCache::record_revision(const std::string& revision, const std::string& commit) const {
  if (find_snapshot(revision) == snapshot(commit)) return;
  const fs::path reference = root_ / "refs" / revision;
  make_cache_folder(reference.parent_path());
  make_cache_folder(locks_);
  const File lock(locks_ / "refs.lock", File::Open::kUpdate);
  lock.lock(true);
  write_file(reference, commit);
}

std::optional<fs::path> ModelCache::find_file(const std::string& commit, const RemoteFile& file) const {
  for (const fs::path& path : {snapshot(commit) / file.name, blob(file)}) {
    if (size_on_disk(path) == file.size) return path;
  }
  return std::nullopt;
}

int64_t ModelCache::missing_bytes(const std::string& commit, const RemoteFile& file) const {
  return find_file(commit, file) ? 0 : file.size - std::clamp<int64_t>(size_on_disk(partial_blob(file)), 0, file.size);
}

int64_t ModelCache::free_bytes() const {
  make_cache_folder(root_);
  return static_cast<int64_t>(fs::space(root_).available);
}

void ModelCache::add_file(const std::string& commit, const RemoteFile& file,
                          FunctionRef<void(ByteRange, BodySink)> download) const {
  const fs::path link = snapshot(commit) / file.name;
  if (size_on_disk(link) == file.size) return;
  for (const fs::path& folder : {locks_, root_ / "blobs", snapshot(commit)}) make_cache_folder(folder);
  const File lock(locks_ / (file.hash + ".lock"), File::Open::kUpdate);
  for (int tries = 0; !lock.lock(false); ++tries) {
    if (tries == 20) note("waiting for another program that is downloading {} of {}", file.name, name_);
    wait_seconds(0.1);
  }
  if (size_on_disk(blob(file)) != file.size) download_blob(file, download);
  if (size_on_disk(link) == file.size) return;

  fs::remove(link);
  std::error_code no_links;
  fs::create_symlink(fs::path("../../blobs") / file.hash, link, no_links);
  // A disk without symbolic links, such as exFAT, holds the file itself in the snapshot.
  if (no_links) fs::rename(blob(file), link);
}

void ModelCache::download_blob(const RemoteFile& file, FunctionRef<void(ByteRange, BodySink)> download) const {
  const File partial(partial_blob(file), File::Open::kUpdate);
  if (partial.size() > file.size) partial.resize(0);
  while (true) {
    int64_t offset = partial.size();
    const bool resumed = offset > 0;
    download({offset, file.size}, [&](std::string_view data) {
      partial.write_at(offset, data.data(), std::ssize(data));
      offset += std::ssize(data);
    });
    if (matches_hash(partial, file)) break;
    partial.resize(0);
    // The damage may lie in what an earlier run left.
    if (resumed) continue;
    fs::remove(partial.path());
    fail(ErrorKind::kNetwork, "{} of {} arrived with the wrong checksum and was discarded; run the command again",
         file.name, name_);
  }
  partial.sync();
  fs::rename(partial.path(), blob(file));
}

}  // namespace bitsmith
