#include "checkpoint/model_move.h"

#include <algorithm>

#include "base/error.h"
#include "base/safe_write.h"

namespace bitsmith {

namespace {

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

std::vector<std::string> with_config_first(const FileSet& names) {
  std::vector<std::string> ordered(names.begin(), names.end());
  std::ranges::stable_partition(ordered, [](const std::string& name) { return name == kConfigName; });
  return ordered;
}

std::vector<std::string> with_config_last(const FileSet& names) {
  const std::vector<std::string> ordered = with_config_first(names);
  return {ordered.rbegin(), ordered.rend()};
}

void move_between(const fs::path& from, const fs::path& to, const std::string& name) {
  fs::create_directories((to / name).parent_path());
  move_file(from / name, to / name);
  std::error_code not_empty;
  if (fs::path(name).has_parent_path()) fs::remove((from / name).parent_path(), not_empty);
}

}  // namespace

void ModelMove::run() const {
  fs::create_directories(to.parent_path());
  if (!is_present(to) && move_folder(from, to)) return;
  for (const std::string& name : with_config_first(replaced)) move_between(to, aside, name);
  for (const std::string& name : with_config_last(files)) move_between(from, to, name);
}

void ModelMove::undo() const {
  for (const std::string& name : replaced) {
    if (!is_present(aside / name) || !is_present(to / name) || files.contains(name)) continue;
    fail(ErrorKind::kInput,
         "{} is in the way of the earlier model, which a stopped run left in {}; move it, and run the command again",
         (to / name).string(), aside.string());
  }
  for (const std::string& name : with_config_first(files)) {
    const bool is_the_old_one = replaced.contains(name) && !is_present(aside / name);
    if (is_present(to / name) && !is_the_old_one) move_between(to, from, name);
  }
  for (const std::string& name : with_config_last(replaced)) {
    if (is_present(aside / name)) move_between(aside, to, name);
  }
}

}  // namespace bitsmith
