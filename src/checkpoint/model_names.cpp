#include "checkpoint/model_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/side_files.h"
#include "format/shard_set.h"
#include "store/model_identity.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

// Null if the file is missing, or is not JSON with that key.
Json stored_value(const fs::path& path, const char* key) {
  try {
    return fs::is_regular_file(path) ? read_json(path).at(key) : Json();
  } catch (const std::exception&) {
    return {};
  }
}

FileSet names_in(const fs::path& folder) {
  FileSet names;
  std::error_code absent;
  for (const fs::path& below : {fs::path(), fs::path(kNamedTemplateFolder)}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / below, absent)) {
      if (!entry.is_directory(absent)) names.insert((below / entry.path().filename()).generic_string());
    }
  }
  return names;
}

// A model card starts with the hub's front matter. A README without it is someone's own.
bool is_model_card(const fs::path& path) {
  if (!fs::is_regular_file(path) || fs::file_size(path) < 3) return false;
  std::string start(3, '\0');
  File(path, File::Open::kRead).read_at(0, start.data(), 3);
  return start == "---";
}

// For a model that does not list its files: those of other tools, of dequantize and synth, and of bitsmith 0.1.
FileSet files_by_convention(const fs::path& folder, const FileSet& incoming) {
  const FileSet present = names_in(folder);
  FileSet own;
  for (const fs::path& shard : indexed_shards(folder)) {
    if (fs::exists(folder / shard)) own.insert(shard.generic_string());
  }
  std::ranges::copy_if(present, std::inserter(own, own.end()), is_shard_name);
  if (own.empty() || !stored_value(folder / kConfigName, "model_type").is_string()) return {};

  const bool card_goes = incoming.contains(kCardName) || present.contains(std::string(kProvenanceName));
  for (const std::string& name : present) {
    // A licence may as well be the user's, so it goes only for a new one of its name.
    const bool side_file =
        is_vision_side_file(name) || (is_text_side_file(name) && (defines_model(name) || incoming.contains(name)));
    if (side_file || name == kConfigName || name == kShardIndexName || name == kProvenanceName ||
        (name == kCardName && card_goes && is_model_card(folder / name))) {
      own.insert(name);
    }
  }
  return own;
}

}  // namespace

bool is_source_file(const fs::path& name) {
  const std::string text = name.generic_string();
  return defines_model(name) || is_text_side_file(text) || text == kCardName || text == kCardChartName ||
         text == kProvenanceName;
}

bool is_shard_name(const std::string& name) {
  constexpr const char* kNumbered = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors";
  return name == "model.safetensors" || fnmatch(kNumbered, name.c_str(), 0) == 0;
}

FileSet names_made_from(const fs::path& source, bool with_vision) {
  FileSet names = names_in(source);
  std::erase_if(names, [&](const std::string& name) {
    return !is_text_side_file(name) && !(with_vision && is_vision_side_file(name));
  });
  if (names.contains("tokenizer.model")) names.insert("tokenizer.json");
  names.insert({kConfigName, std::string(kShardIndexName)});
  return names;
}

FileSet replaceable_files(const fs::path& folder, const FileSet& incoming) {
  FileSet own;
  if (const Json listed = stored_value(folder / kProvenanceName, "files"); listed.is_array()) {
    for (const Json& name : listed) {
      if (name.is_string() && is_source_file(name.get<std::string>())) own.insert(name.get<std::string>());
    }
  } else {
    own = files_by_convention(folder, incoming);
  }
  // The names come from files, which may have been downloaded. None may lead out of the folder.
  const fs::path root = resolve_path(folder);
  std::erase_if(own, [&](const std::string& name) {
    const fs::path path = root / name;
    const fs::file_status status = fs::symlink_status(path);
    return fs::path(name).is_absolute() || resolve_path(path.parent_path()) != path.parent_path() ||
           !fs::exists(status) || fs::is_directory(status);
  });
  return own;
}

}  // namespace bitsmith
