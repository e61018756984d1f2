#include "checkpoint/work_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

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

void remove_unless_saved(File lock) {
  const fs::path work = lock.path().parent_path();
  if (has_saved_work(work)) return;
  for (const fs::path& entry : entries_of(work)) {
    if (entry.filename() != kLockName) fs::remove_all(entry);
  }
  fs::remove(lock.path());
  // NFS keeps a removed file in its folder while it is open.
  {
    const File closed = std::move(lock);
  }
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
    path_ = lock(place);
    for (const fs::path& output : outputs_.paths) {
      if (!is_same_file(output, place)) lock(output);
    }
    take_up_publishing();
    outputs_.check(inputs_);
  } catch (...) {
    unlock();
    throw;
  }
}

WorkFolder::~WorkFolder() {
  if (std::uncaught_exceptions() > 0 && !steps_.empty() && !path_.empty() && has_saved_work(path_)) {
    note("the work so far is kept in {}", path_.string());
  }
  unlock();
}

void WorkFolder::unlock() {
  try {
    for (; !locks_.empty(); locks_.pop_back()) remove_unless_saved(std::move(locks_.back()));
  } catch (const fs::filesystem_error& error) {
    warn("cannot remove {}: {}", error.path1().string(), error.code().message());
  }
}

fs::path WorkFolder::lock(const fs::path& place) {
  const fs::path whole = resolve_path(place), inside = whole / kPartialSuffix,
                 beside = fs::path(whole).concat(kPartialSuffix);
  for (const fs::path& work : {inside, beside}) {
    const fs::file_status status = fs::symlink_status(work);
    if (fs::exists(status) && !fs::is_directory(status)) {
      fail(ErrorKind::kInput, "{} is a link or a file, not a work folder; remove it", work.string());
    }
    inputs_.check_none_in(work);
  }
  const bool in_place = has_saved_work(inside) || (fs::is_directory(whole) && !has_saved_work(beside));
  const fs::path &work = in_place ? inside : beside, &other = in_place ? beside : inside;
  std::error_code error;
  fs::create_directories(work, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}; choose another output", work.string(), error.message());
  locks_.push_back(lock_folder(work, place));
  // Each run locks its own spot and then tries the other, so two that chose differently cannot both go on.
  if (fs::exists(other)) remove_unless_saved(lock_folder(other, place));
  return work;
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
  if (!folder.empty()) {
    resumed_.push_back(folder.filename().string());
  } else {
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
  for (; steps_.size() > first && !path_.empty(); steps_.pop_back()) {
    // An earlier run got further without this error, so the cause may pass.
    if (std::ranges::count(resumed_, steps_.back()) == 0) StepFolder(path_ / steps_.back()).remove();
  }
}

StepFolder WorkFolder::publish_folder() const { return {path_ / kPublishStep, kPublishStep, pool_}; }

void WorkFolder::publish(std::span<const StepFolder> models) {
  // Hours may have passed since the first look.
  inputs_.check_unchanged();
  outputs_.check(inputs_);
  Json record = {{"command", outputs_.command}};
  for (size_t i = 0; i < models.size(); ++i) {
    const FileSet files = files_in(models[i].path());
    // The shards have their checksums already.
    Json checksums = StepFolder::read_record(models[i].path())["state"]["checksums"];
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
  for (const Json& entry : record["moves"]) move_of(entry, path_).run();
  // Their folders are gone or empty, so they are no work to keep for another command.
  for (const StepFolder& model : models) std::erase(resumed_, model.path().filename().string());
  finish();
}

void WorkFolder::take_up_publishing() {
  const Json record = member_or_null(StepFolder::read_record(path_ / kPublishStep), "state");
  if (record.is_null()) return;
  for (const Json& entry : member_or_null(record, "moves")) {
    ModelMove move = move_of(entry, path_);
    // Whatever else has one of their names in the output by now is not taken.
    for (const Json& checksum : entry["checksums"]) {
      if (!StepFolder(move.to, {}, pool_).matches(checksum)) move.files.erase(checksum["file"]);
    }
    const bool has_model = fs::exists(move.to / kConfigName),
               is_delivered = has_model && !fs::exists(move.from / kConfigName);
    const auto is_target = [&](const fs::path& path) { return is_same_file(path, move.to); };
    const bool is_rerun = record["command"] == outputs_.command && std::ranges::any_of(outputs_.paths, is_target);
    // A delivered model stays, unless it is unchanged and is about to be delivered again.
    if (is_delivered && !(is_rerun && move.files.size() == entry["files"].size())) {
      StepFolder(move.from).remove();
    } else if (is_delivered || !has_model || (fs::exists(move.aside) && !files_in(move.aside).empty())) {
      move.undo();
    }
  }
  for (const Json& name : member_or_null(record, "used_up")) StepFolder(path_ / name.get<std::string>()).remove();
  publish_folder().remove();
}

void WorkFolder::finish() {
  if (path_.empty()) return;
  std::vector<std::string> used_up = steps_;
  bool keeps_others = false;
  for (const fs::path& saved : saved_steps()) {
    const std::string name = saved.filename().string();
    if (name == kPublishStep || std::ranges::count(steps_, name) > 0) continue;
    keeps_others = !outputs_.overwrite;
    if (keeps_others) break;
    warn("dropping the work saved in {} by another command", saved.string());
    used_up.push_back(name);
  }
  if (keeps_others) {
    warn("{} keeps the work saved by another command; delete it if that will not be run again", path_.string());
    // That command may have made the steps that this one found.
    std::erase_if(used_up, [&](const std::string& name) { return std::ranges::count(resumed_, name) > 0; });
  }
  // From here on, a later run completes the removal.
  publish_folder().save({{"used_up", used_up}});
  take_up_publishing();
  steps_.clear();
}

}  // namespace bitsmith
