#include "format/torch_file.h"

#include <unistd.h>

#include <numeric>

#include "target.h"

// A whole file, so that the zip's directory and each view's place in its storage are covered too.
void bitsmith::fuzz(std::string_view input) {
  static const fs::path path = fs::temp_directory_path() / fmt::format("bitsmith-fuzz-{}.bin", getpid());
  File(path, File::Open::kCreate).write_at(0, input.data(), std::ssize(input));
  std::vector<MappedFile> mappings;
  for (const StoredTensor& tensor : map_weight_file(path, mappings).tensors) {
    const volatile unsigned sum = std::accumulate(tensor.data.begin(), tensor.data.end(), 0U);
    BITSMITH_CHECK(sum == 0 || tensor.elements() > 0);
  }
}
