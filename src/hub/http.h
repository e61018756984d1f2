#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "hub/settings.h"

namespace bitsmith {

struct HttpReply {
  int status = 0;                              // 0 if no answer came
  std::string failure;                         // why the transfer broke, if it did
  std::map<std::string, std::string> headers;  // names in lower case
  bool from_storage = false;                   // a redirect led to it, and it has none of the hub's error codes

  bool ok() const { return failure.empty() && (status == 200 || status == 206); }
  std::string header(const std::string& name) const;
};

// Bytes `begin` to `end` of a resource, less `end` itself. A negative end means all the rest.
struct ByteRange {
  int64_t begin = 0, end = -1;
};

// Takes the next bytes of the range. They come in order, and once each however often the transfer is tried.
using BodySink = FunctionRef<void(std::string_view)>;

// GET over one reused connection, for one thread. It follows redirects, shows the token only to the endpoint, and
// retries what may pass from where the transfer stopped.
class HubConnection {
 public:
  explicit HubConnection(const HubSettings& settings);

  HttpReply get(const std::string& url, ByteRange range, BodySink sink);
  // Until the hub has answered, a failure to connect is final: someone who is offline should not have to wait.
  void assume_reachable() { reachable_ = true; }

 private:
  HttpReply get_once(std::string url, ByteRange& range, BodySink sink);

  const HubSettings& settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
  bool reachable_ = false;
};

// Where `reference`, which may be relative, leads from `base`.
std::string join_url(const std::string& base, const std::string& reference);
// For one segment of a path.
std::string escape_url(std::string_view text);

// Sleeps, but still answers an interrupt.
void wait_seconds(double seconds);

}  // namespace bitsmith
