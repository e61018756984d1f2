#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hub/http.h"

namespace bitsmith {

struct RemoteFile {
  std::string name;  // at the top of the repository, or in the folder of named templates
  std::string hash;  // SHA-256 for a large file, git's blob SHA-1 for a small one; it names the cached copy
  int64_t size = 0;
};

// One commit of a model on the hub.
struct Repository {
  std::string name, commit;
  std::vector<RemoteFile> files;
};

bool is_repository_name(std::string_view text);
bool is_commit(std::string_view text);

Repository look_up_repository(HubConnection& connection, const HubSettings& settings, const std::string& name,
                              const std::string& revision);

void read_remote_file(HubConnection& connection, const HubSettings& settings, const Repository& repository,
                      const RemoteFile& file, ByteRange range, BodySink sink);

}  // namespace bitsmith
