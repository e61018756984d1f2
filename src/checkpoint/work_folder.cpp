#include "checkpoint/work_folder.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/safe_write.h"
#include "base/sha256.h"
#include "checkpoint/model_move.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

constexpr const char* kLockName = ".lock";
constexpr const char* kPublishStep = "publish";

bool has_saved_work(const fs::path& work) {
  return std::ranges::any_of(entries_of(work),
                             [](const fs::path& path) { return path.extension() == kRecordExtension; });
}

File lock_folder(const fs::path& work, const fs::path& place) {
  std::optional<File> lock = lock_path(work / kLockName, false);
  if (!lock) fail(ErrorKind::kIo, "another run is writing {}; wait for it, or choose another output", place.string());
  return std::move(*lock);
}

void remove_locked_folder(std::optional<File> lock) {
  const fs::path work = lock.value().path().parent_path();
  for (const fs::path& entry : entries_of(work)) {
    if (entry.filename() != kLockName) fs::remove_all(entry);
  }
  fs::remove(work / kLockName);
  // NFS keeps a removed file in its folder while it is open.
  lock.reset();
  std::error_code taken_by_the_next_run;
  fs::remove(work, taken_by_the_next_run);
}

// Outputs are recorded relative to the work folder, so that both may be moved together.
ModelMove move_of(const Json& entry, const fs::path& work) {
  const std::string from = entry["from"];
  return {work / from, resolve_path(work / entry["to"].get<std::string>()), work / kPublishStep / ("replaced-" + from),
          entry["files"], entry["replaced"]};
}

}  // namespace

void OutputFolders::check(const Inputs& inputs, bool must_be_free) const {
  for (const fs::path& output : paths) {
    check_output_folder(output, inputs);
    if (must_be_free && !overwrite) check_output_is_empty(output, advice);
  }
}

WorkFolder::WorkFolder(const fs::path& place, OutputFolders outputs, const Inputs& inputs, ThreadPool& pool)
    : outputs_(std::move(outputs)), inputs_(inputs), pool_(pool) {
  outputs_.check(inputs_, place.empty());
  if (place.empty()) return;
  try {
    lock(place);
    resume_moves();
    if (published_.is_null()) outputs_.check(inputs_);
  } catch (...) {
    tidy();
    throw;
  }
}

WorkFolder::~WorkFolder() { tidy(); }

void WorkFolder::lock(const fs::path& place) {
  const fs::path whole = resolve_path(place), inside = whole / kPartialSuffix,
                 beside = fs::path(whole).concat(kPartialSuffix);
  for (const fs::path& work : {inside, beside}) {
    const fs::file_status status = fs::symlink_status(work);
    if (fs::exists(status) && !fs::is_directory(status)) {
      fail(ErrorKind::kInput, "{} is a link or a file, not a work folder; remove it", work.string());
    }
    inputs_.check_none_in(work);
  }
  path_ = has_saved_work(inside) || (fs::is_directory(whole) && !has_saved_work(beside)) ? inside : beside;
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}; choose another output", path_.string(), error.message());
  lock_.emplace(lock_folder(path_, place));
  // Each run locks its own spot and then tries the other, so two that chose differently cannot both go on.
  const fs::path& other = path_ == inside ? beside : inside;
  if (!fs::exists(other)) return;
  File other_lock = lock_folder(other, place);
  if (!has_saved_work(other)) remove_locked_folder(std::move(other_lock));
}

std::vector<fs::path> WorkFolder::saved_steps() const {
  std::vector<fs::path> folders = entries_of(path_);
  std::erase_if(folders, [](const fs::path& path) { return path.extension() != kRecordExtension; });
  for (fs::path& folder : folders) folder.replace_extension();
  std::ranges::sort(folders);
  return folders;
}

// Shards have their full size from the start, and take up space only where they are written.
int64_t WorkFolder::bytes() const {
  int64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    struct stat status{};
    if (lstat(entry.path().c_str(), &status) == 0) bytes += int64_t{status.st_blocks} * 512;
  }
  return bytes;
}

StepFolder WorkFolder::step(const std::string& name, const Json& key) {
  if (path_.empty()) {
    if (!temporary_) temporary_.emplace("work");
    const fs::path folder = temporary_->path() / steps_.emplace_back(fmt::format("{}-{}", name, steps_.size()));
    fs::create_directory(folder);
    return StepFolder(folder);
  }
  const std::string hash = Sha256().add(code_hash()).add(name).add(dump_json(key)).finish();
  const auto is_taken = [&](const fs::path& folder) {
    return std::ranges::count(steps_, folder.filename().string()) > 0;
  };
  fs::path folder, other;
  for (const fs::path& saved : saved_steps()) {
    if (is_taken(saved) || !saved.filename().string().starts_with(name)) continue;
    const Json record = StepFolder::read_record(saved);
    if (record.is_null()) {
      warn("the record of {} is damaged; computing it again", saved.string());
      StepFolder(saved).remove();
    } else {
      (record["key"] == hash ? folder : other) = saved;
    }
  }
  resumed_steps_ += folder.empty() ? 0 : 1;
  if (folder.empty()) {
    if (!other.empty() && !std::exchange(warned_of_others_, true)) {
      warn(
          "the work saved in {} is for another source, other flags or text, or another build of bitsmith, and is not "
          "used",
          other.string());
    }
    folder = path_ / name;
    for (int number = 2; is_taken(folder) || !StepFolder::read_record(folder).is_null(); ++number) {
      folder = path_ / fmt::format("{}-{}", name, number);
    }
    fs::remove_all(folder);
  }
  fs::create_directories(folder);
  steps_.push_back(folder.filename().string());
  return {folder, hash, pool_, [this] { inputs_.check_unchanged(); }};
}

void WorkFolder::discard_steps(size_t first) {
  for (; steps_.size() > first && !path_.empty(); steps_.pop_back()) StepFolder(path_ / steps_.back()).remove();
}

StepFolder WorkFolder::publish_folder() const { return {path_ / kPublishStep, kPublishStep, pool_}; }

void WorkFolder::publish(std::span<const StepFolder> models, const std::string& job, const Json& result) {
  // Hours may have passed since the first look.
  inputs_.check_unchanged();
  outputs_.check(inputs_);
  Json record = {{"job", job}, {"result", result}, {"steps", steps_}, {"code", code_hash()}};
  for (size_t i = 0; i < models.size(); ++i) {
    const FileSet files = files_in(models[i].path());
    // The shards have their checksums already, if they took long to make.
    Json checksums = member_or_null(member_or_null(StepFolder::read_record(models[i].path()), "state"), "checksums");
    for (const std::string& name : files) {
      if (!is_shard_name(name)) checksums.push_back(models[i].checksum_of(name));
    }
    record["moves"].push_back({{"from", models[i].path().filename().string()},
                               {"to", resolve_path(outputs_.paths[i]).lexically_relative(path_).string()},
                               {"files", files},
                               {"replaced", check_output_names(outputs_.paths[i], inputs_, files)},
                               {"checksums", checksums}});
  }
  publish_folder().save(record);
  for (const Json& entry : record["moves"]) move_of(entry, path_).complete();
  published_ = std::move(record);
  finished_ = true;
}

void WorkFolder::resume_moves() {
  Json record = member_or_null(StepFolder::read_record(path_ / kPublishStep), "state");
  if (record.is_null()) return;
  note("resuming the move of the finished model from {}", path_.string());
  for (const Json& entry : record["moves"]) {
    const ModelMove move = move_of(entry, path_);
    const StepFolder model(move.from, {}, pool_);
    const auto is_there = [&](const std::string& name) { return move.is_waiting(name) || fs::exists(move.to / name); };
    const auto is_intact = [&](const Json& checksum) {
      return !move.is_waiting(checksum[0]) || model.matches(checksum);
    };
    if (!fs::exists(move.from) ||
        (std::ranges::all_of(move.files, is_there) && std::ranges::all_of(entry["checksums"], is_intact))) {
      move.complete();
    } else {
      warn("the finished model in {} is damaged; making it again", move.from.string());
      return publish_folder().remove();
    }
  }
  published_ = std::move(record);
}

std::optional<Json> WorkFolder::earlier_result(const std::string& job) {
  if (published_.is_null()) return {};
  if (published_["code"] == code_hash() && published_["job"] == job) {
    finished_ = true;
    return published_["result"];
  }
  // Those models are in place by now, and count like any others.
  for (const std::string name : published_["steps"]) StepFolder(path_ / name).remove();
  publish_folder().remove();
  published_ = nullptr;
  outputs_.check(inputs_);
  return {};
}

void WorkFolder::tidy() {
  if (!lock_) return;
  try {
    if (finished_) {
      if (!published_.is_null()) steps_ = published_["steps"];
      discard_steps(0);
      for (const fs::path& other : saved_steps()) {
        if (other.filename() == kPublishStep || !outputs_.overwrite) continue;
        warn("dropping the work saved in {} by another command", other.string());
        StepFolder(other).remove();
      }
      publish_folder().remove();
    }
    if (!has_saved_work(path_)) return remove_locked_folder(std::move(lock_));
    if (finished_)
      warn("{} keeps the work saved by another command; run that again, or delete the folder", path_.string());
  } catch (const fs::filesystem_error& error) {
    warn("cannot empty {}: {}; remove it", path_.string(), error.code().message());
  }
}

}  // namespace bitsmith
