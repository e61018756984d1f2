#include "store/paths.h"

#include "base/error.h"

namespace bitsmith {

namespace {

constexpr std::string_view kHubModelPrefix = "models--";

// Unlike weakly_canonical, it goes on following links after a part that does not exist.
fs::path follow_links(const fs::path& absolute, int& links_left) {
  fs::path resolved;
  for (const fs::path& part : absolute) {
    if (part.empty() || part == ".") continue;
    resolved = part == ".." ? resolved.parent_path() : resolved / part;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(resolved, not_a_link);
    if (not_a_link) continue;
    if (--links_left < 0) fail(ErrorKind::kInput, "{} is a loop of links; give another path", resolved.string());
    resolved = follow_links(resolved.parent_path() / target, links_left);
  }
  return resolved;
}

}  // namespace

fs::path resolve_path(const fs::path& path) {
  int links_left = 256;
  return follow_links(path.is_absolute() ? path : fs::current_path() / path, links_left);
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  const fs::path first = resolve_path(a), second = resolve_path(b);
  std::error_code absent;
  return first == second || fs::equivalent(first, second, absent);
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  for (fs::path above = resolve_path(path); above.has_relative_path(); above = above.parent_path()) {
    if (is_same_file(above, folder)) return true;
  }
  return false;
}

bool lies_in_hub_cache(const fs::path& path) {
  bool in_repository = false;
  for (const fs::path& part : resolve_path(path)) {
    if (in_repository && (part == "snapshots" || part == "blobs" || part == "refs")) return true;
    in_repository = part.string().starts_with(kHubModelPrefix) || part.string().starts_with("datasets--");
  }
  return false;
}

std::optional<HubSnapshot> hub_snapshot(const fs::path& folder) {
  const fs::path path = resolve_path(folder);
  std::string name = path.parent_path().parent_path().filename().string();
  if (path.parent_path().filename() != "snapshots" || !name.starts_with(kHubModelPrefix)) return std::nullopt;
  name.erase(0, kHubModelPrefix.size());
  const size_t separator = name.find("--");
  if (separator == std::string::npos) return std::nullopt;
  return HubSnapshot{name.replace(separator, 2, "/"), path.filename().string()};
}

}  // namespace bitsmith
