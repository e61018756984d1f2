#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"

// Who may use the server.
namespace bitsmith {

// Whether the key came as "Authorization: Bearer KEY" or as x-api-key. The time taken says nothing about the key.
bool has_api_key(const HttpRequest& request, std::string_view key);

// A page can make its own name lead to 127.0.0.1, and the browser then sends that name as Host. So a server on loopback
// answers only to this machine's names and to `allowed` ("*": all).
bool host_allowed(std::string_view host, const std::vector<std::string>& allowed);

// A browser lets any page post to loopback, so pages are served only from this machine or from `allowed` ("*": all).
bool origin_allowed(std::string_view origin, const std::vector<std::string>& allowed);

}  // namespace bitsmith
