#include "checkpoint/finished_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/safe_write.h"

namespace bitsmith {

namespace {

constexpr int kFinishedVersion = 1;

fs::path finished_record(const fs::path& work) { return work / kScratchName / "finished.json"; }
fs::path new_model(const fs::path& work) { return work / kScratchName / "new-model"; }
fs::path old_model(const fs::path& work) { return work / kScratchName / "old-model"; }

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

void move_making_folders(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  move_file(from, to);
}

bool stays_below(const fs::path& name) { return name.is_relative() && std::ranges::count(name, fs::path("..")) == 0; }

}  // namespace

FileSet staged_files(const fs::path& work) {
  FileSet names;
  for (auto entry = fs::recursive_directory_iterator(work); entry != fs::recursive_directory_iterator(); ++entry) {
    const std::string name = entry->path().lexically_relative(work).generic_string();
    // bitsmith 0.1 left half-written files as NAME.PID.partial.
    if (name == kLockName || name == kScratchName || name.ends_with(kPartialSuffix) || name.ends_with(".partial")) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      names.insert(name);
    }
  }
  return names;
}

FinishedModel FinishedModel::record(const fs::path& work, const fs::path& output, const std::string& job) {
  FinishedModel model(work, output);
  model.job_ = job;
  model.files_ = staged_files(work);
  fs::create_directories(work / kScratchName);
  model.save();
  return model;
}

std::optional<FinishedModel> FinishedModel::find(const fs::path& work, const fs::path& output) {
  FinishedModel model(work, output);
  try {
    const Json saved = read_json(finished_record(work));
    if (saved.at("version") != kFinishedVersion) return std::nullopt;
    model.job_ = saved.at("job").get<std::string>();
    model.files_ = saved.at("files").get<FileSet>();
    if (saved.contains("replaced")) model.replaced_ = saved["replaced"].get<FileSet>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
  const bool whole = std::ranges::all_of(model.files_, [&](const std::string& name) {
    return stays_below(name) && (model.is_waiting(name) || (model.moving() && is_present(output / name)));
  });
  if (!whole || !std::ranges::all_of(model.replaced_.value_or(FileSet()), stays_below)) return std::nullopt;
  return model;
}

void FinishedModel::save() const {
  Json saved = {{"version", kFinishedVersion}, {"job", job_}, {"files", files_}};
  if (replaced_) saved["replaced"] = *replaced_;
  write_json(finished_record(work_), saved);
}

bool FinishedModel::is_waiting(const std::string& name) const {
  return is_present(work_ / name) || is_present(new_model(work_) / name);
}

void FinishedModel::start_move(FileSet replaced) {
  // In a folder of their own, the files can become a new output in one rename.
  for (const std::string& name : files_) {
    if (is_present(work_ / name)) move_making_folders(work_ / name, new_model(work_) / name);
  }
  replaced_ = std::move(replaced);
  save();
}

void FinishedModel::complete_move() const {
  if (!is_present(output_)) {
    move_file(new_model(work_), output_);
    return;
  }
  // config.json goes first and comes last, so that no mixture of two models ever loads.
  if (replaced_.value().contains(kConfigName)) set_aside(kConfigName);
  for (const std::string& name : *replaced_) set_aside(name);
  for (const std::string& name : files_) {
    if (name != kConfigName) move_in(name);
  }
  move_in(kConfigName);
}

void FinishedModel::set_aside(const std::string& name) const {
  const fs::path path = output_ / name;
  const bool is_the_new_one = files_.contains(name) && !is_waiting(name);
  const fs::path aside = old_model(work_) / name;
  if (!is_the_new_one && is_present(path) && !is_present(aside)) move_making_folders(path, aside);
  std::error_code not_empty;
  if (path.parent_path() != output_) fs::remove(path.parent_path(), not_empty);
}

void FinishedModel::move_in(const std::string& name) const {
  if (!is_waiting(name)) return;
  const fs::path path = output_ / name;
  if (is_present(path)) {
    fail(ErrorKind::kInput, "{} is in the way of the finished model; move it, and run the command again",
         path.string());
  }
  move_making_folders(new_model(work_) / name, path);
}

}  // namespace bitsmith
