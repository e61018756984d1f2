#include "corpus/calibration_text.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/sha256.h"
#include "base/system.h"
#include "corpus/shipped_text.h"
#include "corpus/text_sample.h"

namespace bitsmith {

namespace {

struct Share {
  size_t file;
  int64_t given_before;  // tokens of the same file
  Sequence piece;
};

// The file that has given least gives next. Pieces past `tokens` go as each file is added, so many files cost no more
// memory than one.
std::vector<Sequence> text_of_files(const ModelFiles& source, std::span<const std::string> files, int64_t tokens) {
  TextReader reader(source.folder(), source.config().vocab);
  std::vector<Share> shares;
  for (size_t file = 0; file < files.size(); ++file) {
    int64_t given = 0;
    const int64_t limit = sequence_limit(source.config(), tokens);
    for (Sequence& piece : files[file] == kShippedText ? sample_shipped_calibration(reader, tokens, limit)
                                                       : sample_file(reader, files[file], tokens, limit)) {
      shares.push_back({file, given, std::move(piece)});
      given += std::ssize(shares.back().piece);
    }
    if (given == 0) {
      fail(ErrorKind::kInput, "{}: it holds no text; give a file with text to calibrate on", files[file]);
    }
    std::ranges::sort(shares, {}, [](const Share& share) { return std::pair(share.given_before, share.file); });
    size_t count = 0;
    for (int64_t left = tokens; left > 0 && count < shares.size(); ++count) {
      Sequence& piece = shares[count].piece;
      piece.resize(std::min<int64_t>(std::ssize(piece), left));
      left -= std::ssize(piece);
    }
    shares.resize(count);
  }
  std::vector<Sequence> text;
  for (Share& share : shares) text.push_back(std::move(share.piece));
  return text;
}

}  // namespace

// Tokens of one sequence are much alike, so a small budget is spent on more and shorter ones.
int64_t sequence_limit(const ModelConfig& config, int64_t tokens) {
  const int64_t limit = std::clamp<int64_t>(tokens / 128, 128, 2048);
  return config.max_positions > 0 ? std::min(limit, config.max_positions) : limit;
}

int64_t default_calibration_tokens(const ModelConfig& config) {
  constexpr int64_t kTokensPerInput = 4, kLeast = 32'768;
  const int64_t for_experts = config.top_k > 0 ? int64_t{config.hidden} * config.experts / config.top_k : 0;
  return std::max(kLeast, kTokensPerInput * std::max<int64_t>(for_experts, config.mlp_width));
}

int64_t teacher_tokens(const ModelConfig& config, int64_t tokens) {
  constexpr int64_t kTimesAnExpert = 8, kTokensPerInput = 32;
  if (config.experts == 0) return tokens;
  return std::min(tokens,
                  std::max(kTokensPerInput * config.hidden, kTimesAnExpert * tokens * config.top_k / config.experts));
}

std::span<const Sequence> first_tokens(std::span<const Sequence> text, int64_t tokens) {
  size_t count = 0;
  while (count < text.size() && (tokens -= std::ssize(text[count])) >= 0) ++count;
  return text.first(std::min(std::max<size_t>(count, 1), text.size()));
}

std::vector<Sequence> read_calibration_text(const ModelFiles& source, std::span<const std::string> files,
                                            int64_t tokens) {
  std::vector<Sequence> text = text_of_files(source, files, tokens);
  return_freed_memory();

  for (const Sequence& sequence : text) check_token_range(sequence, source.config(), source.folder().string());
  return text;
}

int64_t token_count(std::span<const Sequence> sequences) {
  int64_t count = 0;
  for (const Sequence& sequence : sequences) count += std::ssize(sequence);
  return count;
}

std::string text_fingerprint(std::span<const Sequence> sequences) {
  Sha256 hash;
  for (const Sequence& sequence : sequences) {
    const uint64_t length = sequence.size();
    hash.add(&length, sizeof(length)).add(sequence.data(), length * sizeof(Token));
  }
  return hash.finish();
}

}  // namespace bitsmith
