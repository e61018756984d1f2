#pragma once

#include <string>
#include <string_view>
#include <vector>

// Who may use the server.
namespace bitsmith {

// Whether an Authorization header is "Bearer KEY". The time taken says nothing about the key.
bool has_api_key(std::string_view authorization, std::string_view key);

// A browser lets any page post to loopback, so pages are served only from this machine or from `allowed` ("*": all).
bool origin_allowed(std::string_view origin, const std::vector<std::string>& allowed);

}  // namespace bitsmith
