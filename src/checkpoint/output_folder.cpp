#include "checkpoint/output_folder.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "checkpoint/side_files.h"

namespace bitsmith {

namespace {

constexpr const char* kWorkSuffix = ".partial-bitsmith";

std::vector<fs::path> entries_of(const fs::path& folder) { return {fs::directory_iterator(folder), {}}; }

bool is_model_file(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") || name == "config.json" ||
         name == kProvenanceName || name == "README.md" || is_text_side_file(name) || is_vision_side_file(name);
}

}  // namespace

void check_output(const fs::path& output, const fs::path& source, bool overwrite) {
  if (output.empty()) fail(ErrorKind::kUsage, "the output path is empty; name a folder");
  if (!fs::exists(fs::symlink_status(output))) return;
  if (!fs::is_directory(output)) {
    fail(ErrorKind::kInput, "{} exists and is not a folder; choose another output", output.string());
  }
  if (!source.empty() && fs::is_directory(source)) {
    // A source may be a folder of links to the real files.
    const auto lies_in_output = [&](const fs::path& entry) {
      return fs::is_regular_file(entry) && fs::equivalent(fs::canonical(entry).parent_path(), output);
    };
    if (fs::equivalent(output, source) || std::ranges::any_of(entries_of(source), lies_in_output)) {
      fail(ErrorKind::kInput, "{} is the source; choose another output folder", output.string());
    }
  }
  const auto is_own = [](const fs::path& entry) { return entry.filename() == kWorkSuffix; };
  if (!overwrite && !std::ranges::all_of(entries_of(output), is_own)) {
    fail(ErrorKind::kInput, "{} exists and is not empty; choose another output, or pass --overwrite", output.string());
  }
}

OutputFolder::OutputFolder(const fs::path& output, const fs::path& source, bool overwrite) {
  check_output(output, source, overwrite);
  output_ = fs::weakly_canonical(fs::absolute(output));
  if (!output_.has_filename()) output_ = output_.parent_path();
  work_ = fs::exists(output_) ? output_ / kWorkSuffix : fs::path(output_.string() + kWorkSuffix);
  if (fs::is_symlink(work_)) fail(ErrorKind::kInput, "{} is a link, not a work folder; remove it", work_.string());
  std::error_code error;
  fs::create_directories(work_, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}; choose another output", work_.string(), error.message());
  if (!lock_.emplace(work_, File::Open::kRead).lock(false)) {
    fail(ErrorKind::kIo, "another run is writing {}; wait for it, or choose another output", output.string());
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (!keep_) fs::remove_all(work_, ignored);
}

void OutputFolder::clear() const {
  for (const fs::path& entry : entries_of(work_)) fs::remove_all(entry);
}

void OutputFolder::require_space(int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(work_, unknown);
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(bytes)) return;
  fail(ErrorKind::kIo, "cannot write {}: it needs {} and the disk has {} of space left; free some or use another disk",
       output_.string(), format_size(bytes), format_size(static_cast<int64_t>(space.available)));
}

void OutputFolder::commit() {
  keep_ = true;
  if (!fs::exists(output_)) {
    fs::rename(work_, output_);
    return;
  }
  // config.json goes first and comes last, so that no mixture of two models ever loads.
  fs::remove(output_ / "config.json");
  for (const fs::path& entry : entries_of(output_)) {
    if (is_model_file(entry) && !fs::is_directory(entry)) fs::remove(entry);
  }
  for (const fs::path& entry : entries_of(work_)) {
    if (entry.filename() != "config.json") fs::rename(entry, output_ / entry.filename());
  }
  fs::rename(work_ / "config.json", output_ / "config.json");
  fs::remove(work_);
}

}  // namespace bitsmith
