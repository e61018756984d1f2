#include "hub/repository.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "format/side_file_names.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxAnswerBytes = 32'000'000;
constexpr int kMaxListingPages = 100;
constexpr int64_t kMaxRemoteFileBytes = 1'000'000'000'000;
constexpr size_t kMaxNamePart = 96;

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_name_part(std::string_view part) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  return !part.empty() && part.size() <= kMaxNamePart && part.find_first_not_of(kLetters) == std::string_view::npos &&
         part[0] != '.' && part[0] != '-' && part.find("--") == std::string_view::npos &&
         part.find("..") == std::string_view::npos;
}

std::string_view how_to_sign_in(const HubSettings& settings) {
  return settings.withholds_token ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN and set HF_TOKEN" : "set HF_TOKEN";
}

[[noreturn]] void fail_on_gate(const HubSettings& settings, const std::string& name) {
  fail(ErrorKind::kNetwork,
       "access to {0} is refused; if it is gated, accept its licence at {1}/{0}, then {2} to a token of that account",
       name, settings.endpoint, how_to_sign_in(settings));
}

// `part` is the revision or the file that was asked for.
[[noreturn]] void fail_on_reply(const HttpReply& reply, const HubSettings& settings, const std::string& name,
                                const std::string& part) {
  const std::string code = reply.header("x-error-code");
  if (reply.status == 0) {
    fail(ErrorKind::kNetwork, "{} is not a folder, and {} cannot be reached ({}); check the path or the connection",
         name, settings.endpoint, reply.failure);
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    fail(ErrorKind::kInput, "{} has no {}; see {}/{} for what it has", name, part, settings.endpoint, name);
  }
  if (code == "GatedRepo" || reply.status == 403) fail_on_gate(settings, name);
  if (reply.status == 401 || reply.status == 404) {
    fail(ErrorKind::kNetwork,
         "{} is neither a folder nor a model that the hub shows; check the spelling, or for a private or gated model "
         "accept its licence and {} to a valid token",
         name, how_to_sign_in(settings));
  }
  fail(ErrorKind::kNetwork, "cannot get {} of {} ({}); run the command again to resume", part, name,
       reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure);
}

[[noreturn]] void fail_on_answer(const HubSettings& settings, const std::string& name) {
  fail(ErrorKind::kNetwork, "what {} says about {} is not a hub's answer; check HF_ENDPOINT and any proxy",
       settings.endpoint, name);
}

// From a Link header, such as `<a>; rel="prev", <b>; rel=next`. Empty on the last page.
std::string next_page(std::string links) {
  std::erase_if(links, [](char letter) { return letter == '"' || letter == '\'' || letter == ' '; });
  const size_t relation = links.find(";rel=next");
  if (relation == std::string::npos) return {};
  const size_t begin = links.rfind('<', relation) + 1;
  return links.substr(begin, links.find('>', begin) - begin);
}

// Asks the hub's API, and replaces `url` with that of the next page, or with nothing.
SortedJson get_page(HubConnection& connection, const HubSettings& settings, const std::string& name,
                    const std::string& revision, std::string& url) {
  std::string body;
  const HttpReply reply = connection.get(url, {}, [&](std::string_view data) {
    if (body.append(data).size() > kMaxAnswerBytes) fail_on_answer(settings, name);
  });
  if (!reply.ok()) fail_on_reply(reply, settings, name, "revision " + revision);
  const std::string next = next_page(reply.header("link"));
  url = next.empty() ? "" : join_url(url, next);
  try {
    return parse_sorted_json(body, name);
  } catch (const Error&) {
    fail_on_answer(settings, name);
  }
}

void add_entry(const SortedJson& entry, const HubSettings& settings, Repository& repository) {
  if (entry.at("type") != "file") return;
  const bool large = entry.contains("lfs") && entry["lfs"].is_object();
  RemoteFile file{entry.at("path"), (large ? entry["lfs"] : entry).at("oid"), entry.at("size")};
  // This also keeps every path inside the snapshot.
  if (file.name.starts_with('.') || file.name.find_first_of(std::string_view("\\\0", 2)) != std::string::npos) return;
  if (file.name.find('/') != std::string::npos && !is_text_side_file(file.name)) return;
  // The hub lists a gated repository for anyone, with stars for its checksums.
  if (file.hash.starts_with('*')) fail_on_gate(settings, repository.name);
  if (!is_hexadecimal(file.hash, large ? 64 : 40) || file.size < 0 || file.size > kMaxRemoteFileBytes) {
    fail_on_answer(settings, repository.name);
  }
  repository.files.push_back(std::move(file));
}

}  // namespace

bool is_repository_name(std::string_view text) {
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && is_name_part(text.substr(0, slash)) && is_name_part(text.substr(slash + 1));
}

bool is_commit(std::string_view text) { return is_hexadecimal(text, 40); }

Repository look_up_repository(HubConnection& connection, const HubSettings& settings, const std::string& name,
                              const std::string& revision) try {
  const std::string api = fmt::format("{}/api/models/{}", settings.endpoint, name);
  std::string url = fmt::format("{}/revision/{}", api, escape_url(revision));
  Repository repository{name, get_page(connection, settings, name, revision, url).at("sha")};
  if (!is_commit(repository.commit)) fail_on_answer(settings, name);

  url = fmt::format("{}/tree/{}?recursive=true", api, repository.commit);
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxListingPages) fail_on_answer(settings, name);
    for (const SortedJson& entry : get_page(connection, settings, name, revision, url)) {
      add_entry(entry, settings, repository);
    }
  }
  return repository;
} catch (const SortedJson::exception&) {
  fail_on_answer(settings, name);
}

void read_remote_file(HubConnection& connection, const HubSettings& settings, const Repository& repository,
                      const RemoteFile& file, ByteRange range, BodySink sink) {
  if (range.begin == range.end) return;
  connection.assume_reachable();
  std::string url = fmt::format("{}/{}/resolve/{}", settings.endpoint, repository.name, repository.commit);
  for (const fs::path& part : fs::path(file.name)) url += "/" + escape_url(part.string());
  const HttpReply reply = connection.get(url, range, sink);
  if (reply.status == 0) {
    fail(ErrorKind::kNetwork, "the connection was lost during {} of {} ({}); run the command again to resume",
         file.name, repository.name, reply.failure);
  }
  if (reply.from_storage && reply.status >= 401 && reply.status <= 404) {
    fail(ErrorKind::kNetwork,
         "the hub's storage host refuses {} of {} (HTTP {}); check any proxy or firewall, then run the command again",
         file.name, repository.name, reply.status);
  }
  if (!reply.ok()) fail_on_reply(reply, settings, repository.name, "file " + file.name);
}

}  // namespace bitsmith
