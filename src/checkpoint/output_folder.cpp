#include "checkpoint/output_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/safe_write.h"
#include "base/units.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), {}};
}

// Inside the output, and beside it.
std::array<fs::path, 2> work_folders(const fs::path& output) {
  return {output / kPartialSuffix, fs::path(output).concat(kPartialSuffix)};
}

bool has_saved_work(const fs::path& work) { return !entries_of(work / kScratchName).empty(); }

fs::path choose_work_folder(const fs::path& output) {
  const auto [inside, beside] = work_folders(output);
  if (has_saved_work(inside)) return inside;
  return has_saved_work(beside) || !fs::exists(output) ? beside : inside;
}

bool holds_files(const fs::path& output) {
  return std::ranges::any_of(entries_of(output),
                             [](const fs::path& path) { return path.filename() != kPartialSuffix; });
}

bool is_being_moved_into(const fs::path& output) {
  const std::optional<FinishedModel> model = FinishedModel::find(choose_work_folder(output), output);
  return model && model->moving();
}

[[noreturn]] void refuse_occupied(const fs::path& output, std::string_view advice) {
  fail(ErrorKind::kInput, "{} exists and is not empty; {}", output.string(), advice);
}

void check_location(const fs::path& given, const Inputs& inputs) {
  if (given.empty()) fail(ErrorKind::kUsage, "the output path is empty; name a folder");
  const fs::path output = resolve_path(given);
  inputs.check_output_folder(output, given.string());
  fs::path nearest = output;
  std::error_code unreachable;
  while (!fs::exists(nearest, unreachable)) nearest = nearest.parent_path();
  if (!fs::is_directory(nearest)) {
    fail(ErrorKind::kInput, "{} exists and is not a folder; choose another output", nearest.string());
  }
  if (access(nearest.c_str(), W_OK | X_OK | (nearest == output ? R_OK : 0)) != 0) {
    fail(ErrorKind::kIo, "cannot write in {}: {}; choose another output", nearest.string(),
         std::generic_category().message(errno));
  }
  for (const fs::path& work : work_folders(output)) {
    const fs::file_status status = fs::symlink_status(work);
    if (fs::exists(status) && !fs::is_directory(status)) {
      fail(ErrorKind::kInput, "{} is a link or a file, not a work folder; remove it", work.string());
    }
    inputs.check_none_in(work);
  }
}

File lock_folder(const fs::path& work, const fs::path& output) {
  std::optional<File> lock = lock_path(work / kLockName, false);
  if (!lock) fail(ErrorKind::kIo, "another run is writing {}; wait for it, or choose another output", output.string());
  return std::move(*lock);
}

// The saved state goes first and in one step, so that a kill never leaves a part of it.
void empty_work_folder(const fs::path& work) {
  const fs::path trash = (work / kScratchName).concat(kPartialSuffix);
  fs::remove_all(trash);
  if (fs::exists(work / kScratchName)) fs::rename(work / kScratchName, trash);
  for (const fs::path& entry : entries_of(work)) {
    if (entry.filename() != kLockName) fs::remove_all(entry);
  }
}

void warn_of_dropping(const fs::path& work) {
  warn(
      "dropping the work saved in {}: it is damaged, or for another source, other flags or text, or another build "
      "of bitsmith",
      work.string());
}

// Shards have their full size from the start, and take up space only where they are written.
int64_t allocated_bytes(const fs::path& folder) {
  int64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    struct stat status{};
    if (lstat(entry.path().c_str(), &status) == 0) bytes += int64_t{status.st_blocks} * 512;
  }
  return bytes;
}

}  // namespace

void check_output(const fs::path& output, const Inputs& inputs, bool overwrite) {
  check_location(output, inputs);
  const fs::path resolved = resolve_path(output);
  if (!overwrite && holds_files(resolved) && !is_being_moved_into(resolved)) refuse_occupied(output, kOverwriteAdvice);
}

FileSet check_output_names(const fs::path& given, const Inputs& inputs, const FileSet& names) {
  const fs::path output = resolve_path(given);
  FileSet incoming = names;
  for (const fs::path& entry : entries_of(output)) {
    if (is_shard_name(entry.filename().string())) incoming.insert(entry.filename().string());
  }
  FileSet replaced = replaceable_files(output, incoming);
  for (const std::string& name : replaced) inputs.check_output_file(output / name, given.string());
  for (const std::string& name : incoming) {
    if (replaced.contains(name)) continue;
    inputs.check_output_file(output / name, given.string());
    const fs::path below = fs::path(name).parent_path();
    const bool no_folder = !below.empty() && !fs::is_directory(fs::symlink_status(output / below));
    const fs::path obstacle = no_folder ? below : fs::path(name);
    if (!fs::exists(fs::symlink_status(output / obstacle))) continue;
    fail(ErrorKind::kInput,
         "{} is no part of an earlier model, and the new one needs its name; move it, or choose another output",
         (given / obstacle).string());
  }
  return replaced;
}

OutputFolder::OutputFolder(const fs::path& output, Inputs inputs, bool overwrite, std::string_view advice)
    : given_(output),
      output_(resolve_path(output)),
      inputs_(std::move(inputs)),
      overwrite_(overwrite),
      advice_(advice) {
  check_location(given_, inputs_);
  try {
    lock_work_folder();
    finished_ = FinishedModel::find(work_, output_);
    if (finished_ && finished_->moving()) {
      note("resuming the move of the finished model from {}", work_.string());
      finished_->complete_move();
    } else if (!overwrite_ && holds_files(output_)) {
      refuse_occupied(given_, advice_);
    }
  } catch (...) {
    remove_work();
    throw;
  }
}

OutputFolder::~OutputFolder() { remove_work(); }

void OutputFolder::lock_work_folder() {
  work_ = choose_work_folder(output_);
  std::error_code error;
  fs::create_directories(work_, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}; choose another output", work_.string(), error.message());
  lock_.emplace(lock_folder(work_, given_));
  keep_ = inherited_ = has_saved_work(work_);
  // Each run locks its own place and then tries the other, so two that chose differently cannot both go on.
  for (const fs::path& other : work_folders(output_)) {
    if (other == work_ || !fs::exists(other)) continue;
    {
      const File lock = lock_folder(other, given_);
      if (has_saved_work(other)) warn("dropping the work saved in {} for that in {}", other.string(), work_.string());
      empty_work_folder(other);
      fs::remove(lock.path());
    }
    fs::remove(other, error);
  }
}

void OutputFolder::remove_work() {
  if (keep_ || !lock_) return;
  try {
    empty_work_folder(work_);
    fs::remove(lock_->path());
  } catch (const fs::filesystem_error& error) {
    warn("cannot empty {}: {}; remove it", work_.string(), error.code().message());
  }
  // NFS keeps a removed file in its folder while it is open.
  lock_.reset();
  std::error_code taken_by_the_next_run;
  fs::remove(work_, taken_by_the_next_run);
}

void OutputFolder::check_names(const FileSet& names) const { check_output_names(given_, inputs_, names); }

void OutputFolder::require_space(int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(work_, unknown);
  if (unknown || space.capacity == 0 || finished_) return;
  const int64_t left = static_cast<int64_t>(space.available) + allocated_bytes(work_);
  if (left >= bytes) return;
  fail(ErrorKind::kIo, "cannot write {}: it needs {} and the disk has {} of space left; free some or use another disk",
       given_.string(), format_size(bytes), format_size(left));
}

bool OutputFolder::finish_earlier_run(const std::string& job) {
  job_ = job;
  if (!finished_) return false;
  if (finished_->job() == job) {
    if (!finished_->moving()) note("resuming with the finished model in {}", work_.string());
    move_into_place();
    return true;
  }
  if (finished_->moving()) {
    // That model is in place by now, and counts like any other.
    keep_ = inherited_ = false;
    if (!overwrite_) refuse_occupied(given_, advice_);
  }
  clear();
  return false;
}

void OutputFolder::clear() {
  if (inherited_) warn_of_dropping(work_);
  keep_ = inherited_ = false;
  finished_.reset();
  empty_work_folder(work_);
}

void OutputFolder::discard() {
  if (finished_) return;
  if (inherited_) warn("dropping the work saved in {}, since it cannot be finished", work_.string());
  keep_ = inherited_ = false;
}

void OutputFolder::commit() {
  inputs_.check_unchanged();
  finished_ = FinishedModel::record(work_, output_, job_);
  keep_ = true;
  move_into_place();
}

void OutputFolder::move_into_place() {
  if (!finished_->moving()) {
    // Hours may have passed since the first look.
    if (!overwrite_ && holds_files(output_)) refuse_occupied(given_, advice_);
    finished_->start_move(check_output_names(given_, inputs_, finished_->files()));
  }
  finished_->complete_move();
  keep_ = false;
}

}  // namespace bitsmith
