#pragma once

#include <string>

#include "base/file.h"

namespace bitsmith {

// What the environment says, under the names and precedence of Hugging Face's own client.
struct HubSettings {
  std::string endpoint;  // without a final slash
  fs::path cache;
  std::string token;
  std::string certificate_file, certificate_folder;
  bool offline = false;
  bool withholds_token = false;  // HF_HUB_DISABLE_IMPLICIT_TOKEN: `token` is empty, whatever is set or saved
  bool links = true;             // a snapshot's files are symbolic links
  bool waits_for_hub = true;     // a busy hub is tried again; off when the cache can answer instead
  int stall_seconds = 30;        // a transfer that brings nothing for this long is tried again
};

HubSettings read_hub_settings();

}  // namespace bitsmith
