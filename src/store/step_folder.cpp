#include "store/step_folder.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "store/checksum.h"

namespace bitsmith {

namespace {

fs::path record_of(fs::path folder) { return folder.concat(kRecordExtension); }

void remove_all_but(const std::set<fs::path>& kept, const fs::path& folder) {
  for (const fs::directory_entry& entry : std::vector(fs::directory_iterator(folder), {})) {
    if (entry.is_directory() && !entry.is_symlink()) remove_all_but(kept, entry);
    std::error_code not_empty;
    if (!kept.contains(entry)) fs::remove(entry, not_empty);
  }
}

}  // namespace

std::set<std::string> files_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) names.insert(entry.path().lexically_relative(folder).generic_string());
  }
  return names;
}

// A record is the SHA-256 of its JSON, a line break, and the JSON.
Json StepFolder::read_record(const fs::path& folder) {
  if (!fs::is_regular_file(record_of(folder))) return {};
  const std::string text = read_file(record_of(folder), kMaxJsonFileBytes);
  const std::string_view json = std::string_view(text).substr(text.find('\n') + 1);
  return text.starts_with(Sha256().add(json).finish()) ? parse_json(json, folder.string()) : Json();
}

Json StepFolder::load() const {
  if (!saves()) return {};
  const Json record = read_record(path_);
  Json state = member_or_null(record, "key") == key_ ? record["state"] : Json();
  std::set<fs::path> covered;
  for (const Json& checksum : member_or_null(state, "checksums")) {
    const fs::path& file = *covered.insert(path_ / checksum["file"].get<std::string>()).first;
    if (matches(checksum)) continue;
    warn("{} is damaged; computing it again", file.string());
    state = nullptr;
    break;
  }
  if (state.is_null()) clear();
  remove_all_but(covered, path_);
  return state;
}

void StepFolder::save(const Json& state) const {
  if (!saves()) return;
  before_save_();
  const std::string json = dump_json({{"key", key_}, {"state", state}});
  write_file(record_of(path_), Sha256().add(json).finish() + "\n" + json);
}

void StepFolder::save_whole() const {
  Json state;
  for (const std::string& name : files_in(path_)) state["checksums"].push_back(checksum_of(name));
  save(state);
}

Json StepFolder::checksum_of(const std::string& file, int64_t offset, std::optional<int64_t> bytes) const {
  if (!saves()) return {};
  const File opened(path_ / file, File::Open::kRead);
  const int64_t count = bytes.value_or(opened.size());
  return {{"file", file},
          {"size", opened.size()},
          {"offset", offset},
          {"bytes", count},
          {"sum", checksum(opened, offset, count, *pool_)}};
}

bool StepFolder::matches(const Json& checksum) const {
  std::error_code absent;
  return checksum["size"] == fs::file_size(path_ / checksum["file"].get<std::string>(), absent) &&
         checksum == checksum_of(checksum["file"], checksum["offset"], checksum["bytes"].get<int64_t>());
}

void StepFolder::remove() const {
  fs::remove(record_of(path_));
  fs::remove_all(path_);
}

void StepFolder::clear() const {
  remove();
  fs::create_directories(path_);
}

}  // namespace bitsmith
