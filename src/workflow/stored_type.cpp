#include "workflow/stored_type.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "corpus/text_reader.h"
#include "model/peak_activation.h"
#include "recipe/blueprint.h"

namespace bitsmith {

namespace {

// Prose, digits, code and another script, since each can wake channels of its own.
constexpr std::string_view kPeakSearchText =
    "The ferry left at 06:45, and by noon the fog had lifted.\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n"
    "Is 17 * 23 = 391? \xE8\xAF\xB7\xE8\xA7\xA3\xE9\x87\x8A\xE3\x80\x82";

// That text, and a user's turn, whose markers often bring the largest values.
std::vector<Sequence> peak_search_sequences(const ModelFiles& source) {
  std::vector<Sequence> sequences;
  try {
    TextReader reader(source.folder(), source.config().vocab);
    sequences.push_back(reader.tokenizer().encode(kPeakSearchText, AddSpecial::kYes));
    sequences.push_back(reader.encode_prompt("Hello"));
  } catch (const Error&) {
    // A vocabulary that is only carried along: any tokens are better than none.
    for (Sequence& tokens = sequences.emplace_back(); std::ssize(tokens) < kPeakSearchTokens;) {
      tokens.push_back(static_cast<Token>(tokens.size() * tokens.size() % source.config().vocab));
    }
  }
  for (Sequence& tokens : sequences) std::erase_if(tokens, [&](Token token) { return token >= source.config().vocab; });
  std::erase(sequences, Sequence());
  return_freed_memory();
  return sequences;
}

}  // namespace

DType usual_type(const ModelFiles& source, std::optional<DType> asked) {
  return make_blueprint({}, source, asked).type;
}

DType safe_type(const ModelFiles& source, std::optional<DType> asked, Backend& backend) {
  const DType type = usual_type(source, asked);
  if (type != DType::kF16) return type;
  const PeakActivation peak = find_peak_activation(source, peak_search_sequences(source), backend);
  // Other text may go higher, and bfloat16 costs little, so the default leaves more room.
  if (peak.size < kFloat16Max * (asked ? 0.9F : 0.5F)) return type;
  const std::string found = fmt::format("activations reach {:.0f} in layer {}, and float16 overflows past {:.0f}",
                                        peak.size, peak.layer, kFloat16Max);
  if (asked) fail(ErrorKind::kInput, "--dtype float16: {}, so MLX would print noise; pass --dtype bfloat16", found);
  note("note: {}, so the build is in bfloat16, not in the source's float16", found);
  return DType::kBf16;
}

}  // namespace bitsmith
