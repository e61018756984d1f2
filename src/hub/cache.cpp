#include "hub/cache.h"

#include <openssl/evp.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <random>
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

// Downloads the rest of `partial`. False, with the file emptied, if its checksum is then wrong.
bool complete_partial(const File& partial, const RemoteFile& file, FunctionRef<void(ByteRange, BodySink)> download) {
  if (partial.size() > file.size) partial.resize(0);
  int64_t offset = partial.size();
  download({offset, file.size}, [&](std::string_view data) {
    partial.write_at(offset, data.data(), std::ssize(data));
    offset += std::ssize(data);
  });
  if (matches_hash(partial, file)) return true;
  partial.resize(0);
  return false;
}

// Backup programs skip a folder that has this file.
void tag_as_cache(const fs::path& cache) {
  const fs::path tag = cache / "CACHEDIR.TAG";
  if (size_on_disk(tag) < 0) std::ofstream(tag) << "Signature: 8a477f597d28d172789f06886806bc55\n";
}

std::string cache_folder_name(std::string name) { return "models--" + name.replace(name.find('/'), 1, "--"); }

}  // namespace

ModelCache::ModelCache(const HubSettings& settings, const std::string& name)
    : name_(name),
      root_(settings.cache / cache_folder_name(name)),
      locks_(settings.cache / ".locks" / cache_folder_name(name)),
      links_(settings.links) {}

std::optional<fs::path> ModelCache::find_snapshot(const std::string& revision) const {
  const fs::path reference = root_ / "refs" / revision;
  const std::string commit = size_on_disk(reference) == 40 ? read_file(reference, 40) : revision;
  std::error_code absent;
  if (!is_commit(commit) || !fs::is_directory(snapshot(commit), absent)) return std::nullopt;
  return snapshot(commit);
}

void ModelCache::record_revision(const std::string& revision, const std::string& commit) const {
  if (find_snapshot(revision) == snapshot(commit)) return;
  const fs::path reference = root_ / "refs" / revision;
  make_cache_folder(reference.parent_path());
  const File lock = open_lock("refs");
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
  if (find_file(commit, file)) return 0;
  const std::vector<fs::path> partials = partial_blobs(file);
  return file.size - (partials.empty() ? 0 : std::clamp<int64_t>(size_on_disk(partials[0]), 0, file.size));
}

int64_t ModelCache::free_bytes() const {
  make_cache_folder(root_);
  return static_cast<int64_t>(fs::space(root_).available);
}

void ModelCache::add_file(const std::string& commit, const RemoteFile& file,
                          FunctionRef<void(ByteRange, BodySink)> download) const {
  const fs::path link = snapshot(commit) / file.name;
  if (size_on_disk(link) == file.size) return;
  for (const fs::path& folder : {root_ / "blobs", link.parent_path()}) make_cache_folder(folder);
  tag_as_cache(root_.parent_path());
  const File lock = open_lock(file.hash);
  for (int tries = 0; !lock.lock(false); ++tries) {
    if (tries == 20) note("waiting for another program that is downloading {} of {}", file.name, name_);
    wait_seconds(0.1);
  }
  if (size_on_disk(link) == file.size) return;
  const bool fresh = size_on_disk(blob(file)) != file.size;
  // Where the disk has no locks, taking one a second time succeeds too.
  if (fresh) download_blob(file, !open_lock(file.hash).lock(false), download);
  link_blob(file, link, fresh);
}

std::vector<fs::path> ModelCache::partial_blobs(const RemoteFile& file) const {
  std::vector<fs::path> paths;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "blobs", absent)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(file.hash + ".") || !name.ends_with(".incomplete")) continue;
    paths.push_back(entry.path());
    if (size_on_disk(paths.back()) > size_on_disk(paths.front())) std::swap(paths.front(), paths.back());
  }
  return paths;
}

fs::path ModelCache::private_path(const RemoteFile& file) const {
  return root_ / "blobs" / fmt::format("{}.{:08x}.incomplete", file.hash, std::random_device()());
}

File ModelCache::open_lock(const std::string& name) const {
  make_cache_folder(locks_);
  File lock(locks_ / (name + ".lock"), File::Open::kUpdate);
  // A group may share the cache.
  std::error_code not_ours;
  fs::permissions(lock.path(), fs::perms::group_read | fs::perms::group_write, fs::perm_options::add, not_ours);
  return lock;
}

// Each writer has a file of its own, so what it has checked is what it publishes.
void ModelCache::download_blob(const RemoteFile& file, bool alone,
                               FunctionRef<void(ByteRange, BodySink)> download) const {
  const fs::path path = private_path(file);
  std::error_code error;
  if (const std::vector<fs::path> earlier = partial_blobs(file); !earlier.empty()) {
    // Without a lock, the earlier file's writer may still be at work.
    if (alone) {
      fs::rename(earlier[0], path, error);
    } else {
      fs::copy_file(earlier[0], path, error);
    }
  }
  const File partial(path, File::Open::kUpdate);
  const bool resumed = partial.size() > 0;
  // The damage may lie in what an earlier run left.
  if (!complete_partial(partial, file, download) && !(resumed && complete_partial(partial, file, download))) {
    fs::remove(path);
    fail(ErrorKind::kNetwork, "{} of {} arrived with the wrong checksum and was discarded; run the command again",
         file.name, name_);
  }
  partial.sync();
  // If this fails because another writer finished first, its copy serves.
  fs::rename(path, blob(file), error);
  for (const fs::path& leftover : partial_blobs(file)) fs::remove(leftover, error);
}

void ModelCache::link_blob(const RemoteFile& file, const fs::path& link, bool fresh) const {
  const fs::path staged = private_path(file).replace_extension(".link");
  std::error_code error;
  if (links_) fs::create_symlink(blob(file).lexically_relative(link.parent_path()), staged, error);
  // Without symbolic links, as on exFAT, the snapshot holds the file itself. Others may link to an older blob.
  if (!links_ || error) {
    if (fresh) {
      fs::rename(blob(file), staged, error);
    } else {
      fs::copy_file(blob(file), staged, error);
    }
  }
  if (!error) fs::rename(staged, link, error);
  std::error_code ignored;
  fs::remove(staged, ignored);
  if (size_on_disk(link) == file.size) return;
  fail(ErrorKind::kIo, "cannot write {}: {}; check the disk and run the command again", link.string(),
       error ? error.message() : "its download was removed meanwhile");
}

}  // namespace bitsmith
