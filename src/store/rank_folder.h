#pragma once

#include "base/file.h"

namespace bitsmith {

// Where a rank other than the first works. It goes with this object or, after a kill, with the next job.
class RankFolder {
 public:
  // In the cache's folder, since it may take as much as a model.
  RankFolder();
  ~RankFolder();
  RankFolder(const RankFolder&) = delete;
  RankFolder& operator=(const RankFolder&) = delete;

  fs::path path() const;

  static void remove_abandoned();

 private:
  File lock_;
};

}  // namespace bitsmith
