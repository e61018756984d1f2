#pragma once

#include "cli/command.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

// The flags that `quantize` and `build` share.
class ModelFlags {
 public:
  // SOURCE and the output, then the command's `own`, then the rest.
  std::vector<Argument> arguments(QuantizeJob& job, const std::vector<Argument>& own);
  // Parses the sizes.
  void complete(QuantizeJob& job) const;

 private:
  std::optional<std::string> max_decode_size_, max_memory_;
};

Argument adapter_argument(std::optional<std::string>& adapter);

}  // namespace bitsmith
