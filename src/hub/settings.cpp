#include "hub/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/strings.h"

namespace bitsmith {

namespace {

constexpr int64_t kMaxTokenFileBytes = 10'000;

// The first of these variables that is set and not empty.
std::string first_variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value && *value) return value;
  }
  return fallback;
}

// A leading ~, $NAME and ${NAME}. As in Python, a variable that is not set stays as it is written.
fs::path expand_path(std::string path) {
  constexpr const char* kNameLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, first_variable({"HOME"}, "."));
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool braced = path[at + 1] == '{';
    const size_t begin = at + 1 + braced, end = std::min(path.find_first_not_of(kNameLetters, begin), path.size());
    const char* value = std::getenv(path.substr(begin, end - begin).c_str());
    if (value == nullptr || (braced && path[end] != '}')) {
      at = end;
    } else {
      path.replace(at, end + braced - at, value);
      at += std::string_view(value).size();
    }
  }
  return path;
}

bool means_true(std::string_view value) {
  const std::string text = lower_case(value);
  return text == "1" || text == "on" || text == "yes" || text == "true";
}

std::string read_token(const fs::path& home) {
  std::string token = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::string origin = "HF_TOKEN";
  const fs::path file = expand_path(first_variable({"HF_TOKEN_PATH"}, (home / "token").string()));
  std::error_code unreadable;
  if (token.empty() && fs::is_regular_file(file, unreadable)) {
    token = read_file(file, kMaxTokenFileBytes);
    origin = file.string();
  }
  token = std::string(trimmed(without_bom(token)));
  if (!std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    fail(ErrorKind::kInput, "{} holds spaces or control characters; it should hold only the access token", origin);
  }
  return token;
}

}  // namespace

HubSettings read_hub_settings() {
  const fs::path home =
      expand_path(first_variable({"HF_HOME"}, first_variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"));
  HubSettings settings;
  settings.endpoint = first_variable({"HF_ENDPOINT"}, "https://huggingface.co");
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  settings.cache = expand_path(first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, (home / "hub").string()));
  settings.withholds_token = means_true(first_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}));
  if (!settings.withholds_token) settings.token = read_token(home);
  settings.links = !means_true(first_variable({"HF_HUB_DISABLE_SYMLINKS"}));
  settings.certificate_file = first_variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"});
  settings.certificate_folder = first_variable({"SSL_CERT_DIR"});
  settings.offline = means_true(first_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  const long timeout = std::strtol(first_variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10);
  if (timeout > 0) settings.stall_seconds = static_cast<int>(std::min(timeout, 86'400L));
  return settings;
}

}  // namespace bitsmith
