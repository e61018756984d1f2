#include "workflow/output_file.h"

#include "base/error.h"
#include "base/safe_write.h"
#include "store/paths.h"

namespace bitsmith {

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

}  // namespace bitsmith
