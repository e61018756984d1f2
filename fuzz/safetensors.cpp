#include "format/safetensors.h"

#include <vector>

#include "target.h"

namespace {

void check_file(bitsmith::Bytes file) {
  for (const bitsmith::StoredTensor& tensor : bitsmith::parse_safetensors(file, "input").tensors) {
    if (tensor.data.empty()) continue;
    BITSMITH_CHECK(tensor.data.data() >= file.data() && &tensor.data.back() <= &file.back());
    BITSMITH_CHECK(tensor.type == bitsmith::DType::kOther || tensor.bytes() == std::ssize(tensor.data));
  }
}

}  // namespace

// Mutation seldom keeps a length right, so an input that starts with a brace is a header line, and gets its length
// here.
void bitsmith::fuzz(std::string_view input) {
  std::vector<uint8_t> file;
  if (input.starts_with('{')) {
    const uint64_t length = input.substr(0, input.find('\n')).size();
    for (int shift = 0; shift < 64; shift += 8) file.push_back(static_cast<uint8_t>(length >> shift));
  }
  file.insert(file.end(), input.begin(), input.end());
  check_file(file);
}
