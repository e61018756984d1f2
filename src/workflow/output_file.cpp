#include "workflow/output_file.h"

#include "base/error.h"

namespace bitsmith {

void check_output_file(const fs::path& path, std::string_view flag, bool overwrite) {
  if (!path.has_filename() || fs::is_directory(path)) {
    fail(ErrorKind::kInput, "{} {} is a folder; give a file name", flag, path.string());
  }
  if (path.has_parent_path() && !fs::is_directory(path.parent_path())) {
    fail(ErrorKind::kInput, "{} {}: the folder {} does not exist; create it first", flag, path.string(),
         path.parent_path().string());
  }
  if (!fs::exists(path)) return;
  if (!fs::is_regular_file(path))
    fail(ErrorKind::kInput, "{} {} is not a plain file; give another name", flag, path.string());
  if (!overwrite) fail(ErrorKind::kInput, "{} {} exists; give another name, or --overwrite", flag, path.string());
}

}  // namespace bitsmith
