#include "server/access.h"

#include <algorithm>
#include <cctype>

#include "base/sha256.h"
#include "base/strings.h"

namespace bitsmith {

bool has_api_key(const HttpRequest& request, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  const auto is_key = [&](std::string_view given) {
    return Sha256().add(given).finish() == Sha256().add(key).finish();
  };
  const std::string_view authorization = request.authorization;
  const bool is_bearer = lower_case(authorization.substr(0, kScheme.size())) == kScheme;
  return is_key(request.api_key) || (is_bearer && is_key(authorization.substr(kScheme.size())));
}

bool origin_allowed(std::string_view origin, const std::vector<std::string>& allowed) {
  if (std::ranges::any_of(allowed, [&](const std::string& entry) { return entry == "*" || entry == origin; })) {
    return true;
  }
  const size_t scheme_end = origin.find("://");
  if (scheme_end == std::string_view::npos) return false;
  std::string_view host = origin.substr(scheme_end + 3);
  if (!host.ends_with(']')) host = host.substr(0, host.rfind(':'));
  return host == "localhost" || host == "127.0.0.1" || host == "[::1]";
}

}  // namespace bitsmith
