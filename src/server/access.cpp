#include "server/access.h"

#include <algorithm>
#include <cctype>

#include "base/sha256.h"
#include "base/strings.h"

namespace bitsmith {

namespace {

std::string without_port(std::string_view host) {
  return lower_case(host.ends_with(']') ? host : host.substr(0, host.rfind(':')));
}

}  // namespace

bool has_api_key(const HttpRequest& request, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  const auto is_key = [&](std::string_view given) {
    return Sha256().add(given).finish() == Sha256().add(key).finish();
  };
  const std::string_view authorization = request.authorization;
  const bool is_bearer = lower_case(authorization.substr(0, kScheme.size())) == kScheme;
  return is_key(request.api_key) || (is_bearer && is_key(authorization.substr(kScheme.size())));
}

bool host_allowed(std::string_view host, const std::vector<std::string>& allowed) {
  // Nobody can register these. The last two are how a container reaches the machine that it runs on.
  constexpr std::string_view kOwnNames[] = {
      "", "localhost", "[::1]", "[::]", "0.0.0.0", "host.docker.internal", "host.containers.internal"};
  std::string name = without_port(host);
  if (name.ends_with('.')) name.pop_back();
  const bool is_loopback = name.starts_with("127.") && name.find_first_not_of("0123456789.") == std::string::npos;
  return is_loopback || name.ends_with(".localhost") || std::ranges::count(kOwnNames, name) > 0 ||
         std::ranges::any_of(allowed,
                             [&](const std::string& entry) { return entry == "*" || without_port(entry) == name; });
}

bool origin_allowed(std::string_view origin, const std::vector<std::string>& allowed) {
  if (std::ranges::any_of(allowed, [&](const std::string& entry) { return entry == "*" || entry == origin; })) {
    return true;
  }
  const size_t scheme_end = origin.find("://");
  if (scheme_end == std::string_view::npos) return false;
  const std::string host = without_port(origin.substr(scheme_end + 3));
  return host == "localhost" || host == "127.0.0.1" || host == "[::1]";
}

}  // namespace bitsmith
