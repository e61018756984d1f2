#include "checkpoint/output_checks.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/safe_write.h"
#include "base/units.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

fs::path nearest_existing(fs::path path) {
  std::error_code unreachable;
  for (path = resolve_path(path); !fs::exists(path, unreachable);) path = path.parent_path();
  return path;
}

}  // namespace

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), {}};
}

void check_output_folder(const fs::path& given, const Inputs& inputs) {
  if (given.empty()) fail(ErrorKind::kUsage, "the output path is empty; name a folder");
  const fs::path output = resolve_path(given), nearest = nearest_existing(output);
  inputs.check_output_folder(output, given.string());
  if (!fs::is_directory(nearest)) {
    fail(ErrorKind::kInput, "{} exists and is not a folder; choose another output", nearest.string());
  }
  if (access(nearest.c_str(), W_OK | X_OK | (nearest == output ? R_OK : 0)) != 0) {
    fail(ErrorKind::kIo, "cannot write in {}: {}; choose another output", nearest.string(),
         std::generic_category().message(errno));
  }
}

void check_output_is_empty(const fs::path& output, std::string_view advice) {
  for (const fs::path& entry : entries_of(resolve_path(output))) {
    if (entry.filename() != kPartialSuffix)
      fail(ErrorKind::kInput, "{} exists and is not empty; {}", output.string(), advice);
  }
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

fs::path check_output_file(const fs::path& path, std::string_view flag, const Inputs& inputs, bool overwrite) {
  const std::string label = fmt::format("{} {}", flag, path.string());
  fs::path target = resolve_path(path);
  if (!path.has_filename() || fs::is_directory(target))
    fail(ErrorKind::kInput, "{} is a folder; give a file name", label);
  inputs.check_output_file(target, label);
  // The system follows /dev/stdout to a pipe, which has no path.
  if (fs::is_other(path) || fs::is_other(target)) {
    fail(ErrorKind::kInput, "{} is not a plain file; give another name", label);
  }
  if (!fs::is_directory(target.parent_path())) {
    fail(ErrorKind::kInput, "{}: the folder {} does not exist; create it first", label, target.parent_path().string());
  }
  if (!overwrite && fs::exists(target)) fail(ErrorKind::kInput, "{} exists; give another name, or --overwrite", label);
  try {
    check_replaceable(target);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", label, error.what());
  }
  return target;
}

void require_space(const fs::path& output, int64_t bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(nearest_existing(output), unknown);
  if (unknown || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) return;
  fail(ErrorKind::kIo, "{} needs {} more, and its disk has {} of space left; free some or use another disk",
       output.string(), format_size(bytes), format_size(static_cast<int64_t>(space.available)));
}

bool share_a_disk(const fs::path& a, const fs::path& b) {
  struct stat first{}, second{};
  return stat(nearest_existing(a).c_str(), &first) == 0 && stat(nearest_existing(b).c_str(), &second) == 0 &&
         first.st_dev == second.st_dev;
}

}  // namespace bitsmith
