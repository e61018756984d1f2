#include "format/gguf_set.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace bitsmith {

namespace {

constexpr int kMaxGgufParts = 4096;

struct SplitPlace {
  int index = 0, count = 1;
  bool operator==(const SplitPlace&) const = default;
};

SplitPlace split_place(const Gguf& gguf, const fs::path& path) {
  const double *count = gguf.find<double>("split.count"), *index = gguf.find<double>("split.no");
  // llama-gguf-split leaves a count of 0 in a file that it has merged.
  if (!count || *count <= 1) return {};
  if (!index || !(*index >= 0 && *index < *count && *count <= kMaxGgufParts)) {
    fail(ErrorKind::kInput, "{}: split.no and split.count name no part of at most {}; fetch or make it again",
         path.string(), kMaxGgufParts);
  }
  return {static_cast<int>(*index), static_cast<int>(*count)};
}

std::string part_ending(SplitPlace place) { return fmt::format("-{:05}-of-{:05}", place.index + 1, place.count); }

}  // namespace

bool is_gguf_path(const fs::path& path) {
  std::error_code absent;
  return lower_case(path.extension().string()) == ".gguf" && !fs::is_directory(path, absent);
}

GgufSet::GgufSet(const fs::path& path) {
  add_part(path);
  if (const SplitPlace given = split_place(header(), path); given.count > 1) {
    std::string stem = path.stem().string();
    if (!stem.ends_with(part_ending(given))) {
      fail(ErrorKind::kInput, "{} is part {} of {}; end its name in {}.gguf, so that the other parts can be found",
           path.string(), given.index + 1, given.count, part_ending(given));
    }
    stem.resize(stem.size() - part_ending(given).size());
    paths_.clear();
    parts_.clear();
    mappings_.clear();
    for (SplitPlace place{0, given.count}; place.index < place.count; ++place.index) {
      const fs::path part = path.parent_path() / (stem + part_ending(place) + path.extension().string());
      if (!fs::exists(part)) fail(ErrorKind::kInput, "{} is missing; fetch every part of the model", part.string());
      add_part(part);
      if (split_place(parts_.back(), part) == place) continue;
      fail(ErrorKind::kInput, "{} is not the part that its name says; fetch it again", part.string());
    }
  }
  for (const Gguf& part : parts_) {
    for (const GgufTensor& tensor : part.tensors) {
      if (by_name_.emplace(tensor.name, &tensor).second) continue;
      fail(ErrorKind::kInput, "{}: tensor {} is in two parts; fetch them all again", path.string(), tensor.name);
    }
  }
}

void GgufSet::add_part(const fs::path& path) {
  paths_.push_back(path);
  parts_.push_back(parse_gguf(mappings_.emplace_back(path).bytes(), path.string()));
}

const GgufTensor* GgufSet::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

void GgufSet::release() const {
  for (const MappedFile& mapping : mappings_) release_mapped(mapping.bytes());
}

}  // namespace bitsmith
