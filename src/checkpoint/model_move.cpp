#include "checkpoint/model_move.h"

#include "base/error.h"
#include "base/safe_write.h"
#include "store/checksum.h"

namespace bitsmith {

namespace {

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

void move_making_folders(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  move_file(from, to);
}

void set_aside(const ModelMove& move, const std::string& name) {
  const fs::path path = move.to / name;
  const bool is_the_new_one = move.files.contains(name) && !move.is_waiting(name);
  if (!is_the_new_one && is_present(path) && !is_present(move.aside / name))
    move_making_folders(path, move.aside / name);
  std::error_code not_empty;
  if (path.parent_path() != move.to) fs::remove(path.parent_path(), not_empty);
}

void move_in(const ModelMove& move, const std::string& name) {
  if (!move.is_waiting(name)) return;
  // A copy to another disk may have been whole just before a kill.
  if (is_present(move.to / name) &&
      !(fs::is_regular_file(move.to / name) && file_sha256(move.to / name) == file_sha256(move.from / name))) {
    fail(ErrorKind::kInput, "{} is in the way of the finished model; move it, and run the command again",
         (move.to / name).string());
  }
  move_making_folders(move.from / name, move.to / name);
}

}  // namespace

FileSet files_in(const fs::path& folder) {
  FileSet names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) names.insert(entry.path().lexically_relative(folder).generic_string());
  }
  return names;
}

bool ModelMove::is_waiting(const std::string& name) const { return is_present(from / name); }

void ModelMove::complete() const {
  if (!is_waiting(kConfigName)) return;
  fs::create_directories(to.parent_path());
  if (!is_present(to) && move_folder(from, to)) return;
  // config.json goes first and comes last, so that no mixture of two models ever loads.
  if (replaced.contains(kConfigName)) set_aside(*this, kConfigName);
  for (const std::string& name : replaced) set_aside(*this, name);
  for (const std::string& name : files) {
    if (name != kConfigName) move_in(*this, name);
  }
  move_in(*this, kConfigName);
}

}  // namespace bitsmith
