#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/system.h"
#include "base/units.h"
#include "base/version.h"

namespace bitsmith {

namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 5;         // in a row, with no byte gained
constexpr int kMaxStorageRetries = 2;  // a fresh signed address helps at once or not at all
constexpr double kMaxRetrySeconds = 300;
constexpr long kConnectSeconds = 15;
constexpr size_t kMaxHeaders = 1000;

// One request and its answer, as libcurl's callbacks see them.
struct Transfer {
  ByteRange& range;
  BodySink sink;
  HttpReply reply = {};
  int64_t position = 0;  // of the next byte that arrives, within the resource
  std::exception_ptr error = nullptr;

  bool satisfied() const { return range.begin == range.end; }

  bool take_header(std::string_view line) {
    line = line.substr(0, line.find_last_not_of(" \r\n") + 1);
    if (line.starts_with("HTTP/")) {
      reply = {.status = std::atoi(std::string(line.substr(line.find(' ') + 1, 3)).c_str())};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1), " ");
    } else if (reply.status == 206) {
      const std::string span = reply.header("content-range");
      position = span.starts_with("bytes ") ? std::strtoll(span.c_str() + 6, nullptr, 10) : -1;
      return position >= 0 && position <= range.begin;
    }
    return reply.headers.size() <= kMaxHeaders;
  }

  // A server may ignore the range and send everything, so only the wanted part is passed on.
  bool take_body(std::string_view data) {
    if (!reply.ok()) return false;
    const int64_t skipped = std::clamp<int64_t>(range.begin - position, 0, std::ssize(data));
    position += std::ssize(data);
    data.remove_prefix(skipped);
    const bool surplus = range.end >= 0 && std::ssize(data) > range.end - range.begin;
    if (surplus) data = data.substr(0, range.end - range.begin);
    sink(data);
    range.begin += std::ssize(data);
    return !surplus;
  }

  // No exception may cross libcurl.
  bool guarded(FunctionRef<bool()> action) {
    try {
      check_interrupt();
      return action();
    } catch (...) {
      error = std::current_exception();
      return false;
    }
  }
};

template <bool (Transfer::*Take)(std::string_view)>
size_t on_bytes(char* data, size_t /*size*/, size_t count, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  return transfer.guarded([&] { return (transfer.*Take)({data, count}); }) ? count : 0;
}

int on_tick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<Transfer*>(context)->guarded([] { return true; }) ? 0 : 1;
}

void perform(CURL* curl, const std::string& url, const std::string& token, Transfer& transfer) {
  const ByteRange asked = transfer.range;
  const std::string span = fmt::format("{}-{}", asked.begin, asked.end < 0 ? "" : std::to_string(asked.end - 1));
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      token.empty() ? nullptr : curl_slist_append(nullptr, ("Authorization: Bearer " + token).c_str()),
      curl_slist_free_all);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_RANGE, asked.begin == 0 && asked.end < 0 ? nullptr : span.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode result = curl_easy_perform(curl);
  if (transfer.error) std::rethrow_exception(transfer.error);

  HttpReply& reply = transfer.reply;
  if (transfer.satisfied() || reply.status >= 300) return;
  if (result != CURLE_OK) {
    reply.failure = curl_easy_strerror(result);
  } else if (asked.end >= 0) {
    reply.failure = "the transfer ended early";
  }
}

int retries_for(const HttpReply& reply) {
  const int status = reply.status;
  if (status == 403 && reply.from_storage) return kMaxStorageRetries;
  const bool busy = status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
  return busy || !reply.failure.empty() ? kMaxRetries : 0;
}

double retry_seconds(const HttpReply& reply, int failures) {
  std::string asked = reply.header("retry-after");
  const std::string limit = reply.header("ratelimit");
  if (const size_t at = limit.find(";t="); asked.empty() && reply.status == 429 && at != std::string::npos) {
    asked = limit.substr(at + 3);
  }
  if (asked.empty() || !std::isdigit(static_cast<unsigned char>(asked[0]))) return 1 << failures;
  return std::min(std::strtod(asked.c_str(), nullptr), kMaxRetrySeconds);
}

CURL* open_curl() {
  [[maybe_unused]] static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* curl = curl_easy_init();
  if (!curl) throw std::bad_alloc();
  return curl;
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HubConnection::HubConnection(const HubSettings& settings) : settings_(settings), curl_(open_curl(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_USERAGENT, fmt::format("bitsmith/{}", version()).c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(settings.stall_seconds));
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_bytes<&Transfer::take_header>);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes<&Transfer::take_body>);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
  if (!settings.certificate_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings.certificate_file.c_str());
  if (!settings.certificate_folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, settings.certificate_folder.c_str());
}

HttpReply HubConnection::get(const std::string& url, ByteRange range, BodySink sink) {
  for (int failures = 0;;) {
    const int64_t before = range.begin;
    // Each try starts from the hub's address, because the signed one that it leads to expires.
    HttpReply reply = get_once(url, range, sink);
    reachable_ |= reply.status != 0;
    if (retries_for(reply) == 0 || !reachable_) return reply;
    if (range.begin > before) {
      failures = 0;
      continue;
    }
    if (failures >= retries_for(reply) || (!settings_.waits_for_hub && reply.status != 403)) return reply;
    const double seconds = retry_seconds(reply, failures++);
    if (seconds >= 4) {
      note("the hub is not answering ({}); trying again in {}",
           reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure, format_duration(seconds));
    }
    wait_seconds(seconds);
  }
}

HttpReply HubConnection::get_once(std::string url, ByteRange& range, BodySink sink) {
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    if (!url.starts_with("https://") && !url.starts_with("http://")) {
      fail(ErrorKind::kNetwork, "{} is not an http or https address; check HF_ENDPOINT", url);
    }
    Transfer transfer{range, sink};
    perform(curl_.get(), url, url.starts_with(settings_.endpoint + "/") ? settings_.token : "", transfer);
    transfer.reply.from_storage = hop > 0 && transfer.reply.header("x-error-code").empty();
    const std::string location = transfer.reply.header("location");
    if (transfer.reply.status / 100 != 3 || location.empty()) return transfer.reply;
    url = join_url(url, location);
  }
  fail(ErrorKind::kNetwork, "{} redirects more than {} times; check HF_ENDPOINT", settings_.endpoint, kMaxRedirects);
}

std::string join_url(const std::string& base, const std::string& reference) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  char* text = nullptr;
  if (curl_url_set(url.get(), CURLUPART_URL, base.c_str(), 0) != CURLUE_OK ||
      curl_url_set(url.get(), CURLUPART_URL, reference.c_str(), 0) != CURLUE_OK ||
      curl_url_get(url.get(), CURLUPART_URL, &text, 0) != CURLUE_OK) {
    fail(ErrorKind::kNetwork, "the hub pointed to {:.200}, which is not a web address; check HF_ENDPOINT", reference);
  }
  return std::unique_ptr<char, void (*)(void*)>(text, curl_free).get();
}

std::string escape_url(std::string_view text) {
  if (text.empty()) return {};
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

void wait_seconds(double seconds) {
  for (const double end = monotonic_seconds() + seconds; monotonic_seconds() < end;) {
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace bitsmith
