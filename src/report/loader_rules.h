#pragma once

#include "families/family.h"

namespace bitsmith {

// What a build holds, or will hold, beside its config.
struct BuildContents {
  bool has_tower = false;
  bool has_unrepeated_embedding = false;  // it is quantized, and not stored as the head too
};

// Which loaders refuse such a build or compute other logits, and why. All of it is known before the build is written.
LoaderFindings check_for_loaders(const Json& config, BuildContents contents);

}  // namespace bitsmith
