#include "store/result_cache.h"

#include <algorithm>
#include <cstdlib>
#include <random>
#include <utility>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/units.h"

namespace bitsmith {

namespace {

// An entry is its contents, then the SHA-256 of the code, the key and the contents.
constexpr std::string_view kEntryExtension = ".bitsmith-cache";
constexpr int64_t kDigestLetters = 64;

Sha256 keyed_hash(std::string_view key) {
  Sha256 hash;
  hash.add(code_hash()).add(key);
  return hash;
}

}  // namespace

fs::path default_cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"BITSMITH_CACHE", ""}, {"XDG_CACHE_HOME", "bitsmith"}, {"HOME", ".cache/bitsmith"}};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

class ResultCache::Reader {
 public:
  Reader(const fs::path& path, std::string_view key) : file_(path, File::Open::kRead), hash_(keyed_hash(key)) {}

  int64_t size() const { return std::max<int64_t>(file_.size() - kDigestLetters, 0); }
  void read(void* data, int64_t bytes) {
    file_.read_at(offset_, data, bytes);
    hash_.add(data, bytes);
    offset_ += bytes;
  }
  bool intact() {
    std::string digest(kDigestLetters, '\0');
    file_.read_at(offset_, digest.data(), kDigestLetters);
    return digest == hash_.finish();
  }

 private:
  File file_;
  Sha256 hash_;
  int64_t offset_ = 0;
};

class ResultCache::Writer {
 public:
  Writer(const fs::path& path, std::string_view key) : file_(path, File::Open::kCreate), hash_(keyed_hash(key)) {}

  void write(const void* data, int64_t bytes) {
    file_.write_at(offset_, data, bytes);
    hash_.add(data, bytes);
    offset_ += bytes;
  }
  void finish() { file_.write_at(offset_, hash_.finish().data(), kDigestLetters); }

 private:
  File file_;
  Sha256 hash_;
  int64_t offset_ = 0;
};

ResultCache::ResultCache(fs::path folder, int64_t max_bytes) : folder_(std::move(folder)), max_bytes_(max_bytes) {}

fs::path ResultCache::entry_path(std::string_view key) const {
  return folder_ / keyed_hash(key).finish().append(kEntryExtension);
}

bool ResultCache::load(std::string_view key, FunctionRef<void(Reader&)> read) const {
  const fs::path path = entry_path(key);
  std::error_code ignored;
  if (folder_.empty() || !fs::exists(path, ignored)) return false;
  try {
    Reader reader(path, key);
    read(reader);
    if (!reader.intact()) fail(ErrorKind::kInput, "{} is damaged or comes from another model or text", path.string());
  } catch (const Error& error) {
    warn("{}; computing it again", error.what());
    return false;
  }
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return true;
}

void ResultCache::save(std::string_view key, int64_t bytes, FunctionRef<void(Writer&)> write) const {
  if (folder_.empty()) return;
  if (bytes > max_bytes_) {
    warn("a result of {} is not cached: the cache holds {}", format_size(bytes), format_size(max_bytes_));
    return;
  }
  // With the entries' extension, what a killed run leaves is evicted in its turn.
  const fs::path partial = folder_ / fmt::format("partial-{:08x}{}", std::random_device()(), kEntryExtension);
  try {
    fs::create_directories(folder_);
    make_room(bytes);
    Writer writer(partial, key);
    write(writer);
    writer.finish();
    fs::rename(partial, entry_path(key));
  } catch (const std::runtime_error& error) {
    warn("the result is not cached: {}; set BITSMITH_CACHE to another folder", error.what());
    std::error_code ignored;
    fs::remove(partial, ignored);
  }
}

void ResultCache::make_room(int64_t bytes) const {
  std::vector<fs::directory_entry> entries;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    if (entry.path().extension() != kEntryExtension) continue;
    entries.push_back(entry);
    bytes += static_cast<int64_t>(entry.file_size());
  }
  while (bytes > max_bytes_ && !entries.empty()) {
    const auto oldest =
        std::ranges::min_element(entries, {}, [](const auto& entry) { return entry.last_write_time(); });
    bytes -= static_cast<int64_t>(oldest->file_size());
    fs::remove(oldest->path());
    entries.erase(oldest);
  }
}

std::optional<std::string> ResultCache::load_bytes(std::string_view key) const {
  std::string bytes;
  const bool found = load(key, [&](Reader& reader) {
    bytes.resize(reader.size());
    reader.read(bytes.data(), std::ssize(bytes));
  });
  return found ? std::optional(std::move(bytes)) : std::nullopt;
}

void ResultCache::save_bytes(std::string_view key, std::string_view bytes) const {
  save(key, std::ssize(bytes), [&](Writer& writer) { writer.write(bytes.data(), std::ssize(bytes)); });
}

bool ResultCache::load_rows(std::string_view key, RowStore& rows) const {
  return load(key,
              [&](Reader& reader) { rows.import_bytes([&](void* data, int64_t bytes) { reader.read(data, bytes); }); });
}

void ResultCache::save_rows(std::string_view key, const RowStore& rows) const {
  save(key, rows.rows() * rows.cols() * int64_t{sizeof(float)},
       [&](Writer& writer) { rows.export_bytes([&](const void* data, int64_t bytes) { writer.write(data, bytes); }); });
}

}  // namespace bitsmith
