#include "format/torch_pickle.h"

#include <algorithm>

#include "target.h"

void bitsmith::fuzz(std::string_view input) {
  for (const PickledTensor& tensor : parse_torch_pickle(input, "input")) {
    BITSMITH_CHECK(tensor.strides.size() == tensor.shape.size() && tensor.offset >= 0 && tensor.elements() >= 0);
    BITSMITH_CHECK(std::ranges::all_of(tensor.strides, [](int64_t stride) { return stride >= 0; }));
  }
}
