#include "format/gguf.h"

#include <vector>

#include "target.h"

void bitsmith::fuzz(std::string_view input) {
  const Bytes file(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  for (const GgufTensor& tensor : parse_gguf(file, "input").tensors) {
    BITSMITH_CHECK(tensor.data.data() >= file.data() && &tensor.data.back() <= &file.back());
    std::vector<float> weights(TensorLayout{.shape = tensor.shape}.elements());
    BITSMITH_CHECK(tensor.type->bytes(std::ssize(weights)) == std::ssize(tensor.data));
    tensor.type->decode(tensor.data.data(), weights);
  }
}
