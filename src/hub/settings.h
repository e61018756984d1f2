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
  int stall_seconds = 30;  // a transfer that brings nothing for this long is tried again
};

HubSettings read_hub_settings();

}  // namespace bitsmith
