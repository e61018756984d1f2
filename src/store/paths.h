#pragma once

#include <optional>
#include <string>

#include "base/file.h"

// Where a path really leads.
namespace bitsmith {

// Absolute, with no ".", ".." or links, whether or not all of it exists.
fs::path resolve_path(const fs::path& path);

// Also through links, hard ones too, and in another letter case on a disk that ignores it.
bool is_same_file(const fs::path& a, const fs::path& b);
// Whether `path` is `folder` or lies below it.
bool lies_in(const fs::path& path, const fs::path& folder);

// Whether it lies among the snapshots, blobs or refs of a Hugging Face cache, which other programs trust.
bool lies_in_hub_cache(const fs::path& path);

struct HubSnapshot {
  std::string name, commit;
};
// What a folder such as models--ORG--NAME/snapshots/COMMIT is a copy of.
std::optional<HubSnapshot> hub_snapshot(const fs::path& folder);

}  // namespace bitsmith
