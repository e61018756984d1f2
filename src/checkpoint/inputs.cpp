#include "checkpoint/inputs.h"

#include "base/error.h"
#include "checkpoint/model_names.h"
#include "format/side_file_names.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

void refuse_hub_cache(const fs::path& path, std::string_view label) {
  if (!lies_in_hub_cache(path)) return;
  fail(ErrorKind::kInput, "{} lies in a Hugging Face cache, which holds only downloads; write somewhere else", label);
}

}  // namespace

Inputs& Inputs::add_model(const fs::path& folder) {
  std::error_code absent;
  if (!fs::is_directory(folder, absent)) return *this;
  models_.push_back(folder);
  watches_.emplace_back(folder);
  for (const fs::path& name : defining_files(folder)) add_file(folder / name);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const fs::path name = entry.path().filename();
    if (is_source_file(name) && !defines_model(name) && entry.is_regular_file(absent)) add_file(entry.path());
  }
  return *this;
}

Inputs& Inputs::add_file(const fs::path& path) {
  if (!path.empty()) files_.push_back(path);
  return *this;
}

void Inputs::check_output_file(const fs::path& path, std::string_view label) const {
  const fs::path folder = resolve_path(path.parent_path()), name = path.filename();
  for (const fs::path& file : files_) {
    std::error_code absent;
    if (!fs::equivalent(folder / name, file, absent)) continue;
    fail(ErrorKind::kUsage, "{} would replace {}, which this command reads; write somewhere else", label,
         file.string());
  }
  for (const fs::path& model : models_) {
    if ((is_same_file(folder, model) && is_source_file(name)) || is_same_file(folder, model / kNamedTemplateFolder)) {
      fail(ErrorKind::kUsage, "{} would become part of the model in {}, which this command reads; write somewhere else",
           label, model.string());
    }
  }
  refuse_hub_cache(folder, label);
}

void Inputs::check_output_folder(const fs::path& folder, std::string_view label) const {
  for (const fs::path& model : models_) {
    if (is_same_file(folder, model) || is_same_file(folder, model / kNamedTemplateFolder)) {
      fail(ErrorKind::kInput, "{} is the source; choose another output folder", label);
    }
  }
  refuse_hub_cache(folder, label);
}

void Inputs::check_none_in(const fs::path& folder) const {
  if (!fs::exists(folder)) return;
  for (const fs::path& file : files_) {
    if (!lies_in(file, folder) && !lies_in(file.parent_path(), folder)) continue;
    fail(ErrorKind::kInput, "{} lies in the work folder {}, which will be removed; move it, or choose another output",
         file.string(), folder.string());
  }
}

void Inputs::check_unchanged() const {
  for (const ModelWatch& watch : watches_) watch.check();
}

}  // namespace bitsmith
