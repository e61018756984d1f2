// Prints the pieces of the built-in text that calibration reads for a model, so that other quantizers can read the
// same. usage: bench_calibration_text MODEL TOKENS
#include "corpus/calibration_text.h"

#include <fmt/format.h>

#include "base/utf8.h"
#include "corpus/shipped_text.h"
#include "hub/hub.h"
#include "text/tokenizer.h"

int main(int argc, char** argv) try {
  using namespace bitsmith;
  if (argc != 3) throw std::runtime_error("usage: bench_calibration_text MODEL TOKENS");
  const ModelFiles model(resolve_model(argv[1]));
  const Tokenizer tokenizer = Tokenizer::load(model.folder());
  const std::vector<std::string> files = {std::string(kShippedText)};
  for (const Sequence& piece : read_calibration_text(model, files, std::stoll(argv[2]))) {
    fmt::print("{}\n", repair_utf8(tokenizer.decode(piece)));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
