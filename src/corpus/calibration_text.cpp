#include "corpus/calibration_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/system.h"
#include "base/units.h"
#include "corpus/own_text.h"
#include "corpus/text_reader.h"
#include "store/result_cache.h"

namespace bitsmith {

namespace {

constexpr int kOwnTextVersion = 1;

// Tokens of one sequence are much alike, so a small budget is spent on more and shorter ones.
int64_t sequence_limit(const ModelConfig& config, int64_t tokens) {
  const int64_t limit = std::clamp<int64_t>(tokens / 64, 128, 2048);
  return config.max_positions > 0 ? std::min(limit, config.max_positions) : limit;
}

std::vector<Sequence> pieces_of_file(TextReader& reader, const fs::path& file, int64_t tokens, int64_t piece_length) {
  // Enough to choose from, without tokenizing a huge file whole.
  const int64_t scanned = std::max<int64_t>(4 * tokens, 500'000);
  std::vector<Sequence> pieces;
  for (const Sequence& document : reader.read_documents(file, scanned)) {
    for (int64_t first = 0; first < std::ssize(document); first += piece_length) {
      pieces.emplace_back(document.begin() + first,
                          document.begin() + std::min<int64_t>(first + piece_length, std::ssize(document)));
    }
  }
  if (pieces.empty())
    fail(ErrorKind::kInput, "{}: it holds no text; give a file with text to calibrate on", file.string());
  // Steps of about the golden ratio visit every piece, and any first few of them are spread evenly.
  size_t step = pieces.size() * 618 / 1000;
  while (std::gcd(step, pieces.size()) != 1) ++step;
  std::vector<Sequence> spread;
  for (size_t i = 0; i < pieces.size(); ++i) spread.push_back(std::move(pieces[i * step % pieces.size()]));
  return spread;
}

std::vector<Sequence> text_of_files(const ModelFiles& source, std::span<const fs::path> files, int64_t tokens) {
  struct Supply {
    std::vector<Sequence> pieces;
    size_t next = 0;
    int64_t given = 0;
  };
  TextReader reader(source.folder());
  std::vector<Supply> supplies;
  for (const fs::path& file : files) {
    supplies.push_back({pieces_of_file(reader, file, tokens, sequence_limit(source.config(), tokens))});
  }
  std::vector<Sequence> text;
  for (int64_t left = tokens; left > 0 && !supplies.empty();) {
    const auto supply = std::ranges::min_element(supplies, {}, &Supply::given);
    Sequence& piece = text.emplace_back(std::move(supply->pieces[supply->next++]));
    piece.resize(std::min<int64_t>(std::ssize(piece), left));
    left -= std::ssize(piece);
    supply->given += std::ssize(piece);
    if (supply->next == supply->pieces.size()) supplies.erase(supply);
  }
  return text;
}

std::vector<Sequence> saved_own_text(const fs::path& path, const std::string& key) {
  try {
    const Json saved = read_json(path);
    if (saved.at("version") == kOwnTextVersion && saved.at("key") == key) {
      auto text = saved.at("sequences").get<std::vector<Sequence>>();
      if (saved.at("sha256") == text_fingerprint(text)) return text;
    }
  } catch (const std::exception&) {
    warn("{} is damaged, so the text is written again", path.string());
  }
  return {};
}

std::vector<Sequence> own_text(const ModelFiles& source, int64_t tokens, int64_t max_memory, Backend& backend,
                               const fs::path& cache_folder) {
  Sha256 prompts;
  for (const std::string_view prompt : calibration_prompts()) prompts.add(prompt);
  const std::string key = fmt::format("{} {}", tokens, prompts.finish());
  const fs::path cache = cache_folder / fmt::format("text-{}.json", model_identity(source.folder()));
  std::vector<Sequence> text;
  if (!cache_folder.empty() && fs::exists(cache)) text = saved_own_text(cache, key);
  if (!text.empty()) return text;

  text = write_own_text(
      source.folder(), backend, calibration_prompts(),
      {.total_tokens = tokens, .max_reply_tokens = sequence_limit(source.config(), tokens), .max_memory = max_memory});
  return_freed_memory();
  if (!cache_folder.empty()) {
    fs::create_directories(cache_folder);
    write_file(
        cache,
        dump_json(
            Json{{"version", kOwnTextVersion}, {"key", key}, {"sha256", text_fingerprint(text)}, {"sequences", text}}));
  }
  return text;
}

}  // namespace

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

std::vector<Sequence> calibration_text(const ModelFiles& source, const CalibrationRequest& request, Backend& backend,
                                       const fs::path& cache_folder) {
  if (request.tokens < 0 || request.tokens > kMaxCalibrationTokens) {
    fail(ErrorKind::kUsage, "--calibration-tokens: {} is out of range; give 1 to {}", request.tokens,
         format_count(kMaxCalibrationTokens));
  }
  const int64_t tokens = request.tokens > 0 ? request.tokens : default_calibration_tokens(source.config());
  if (request.files.empty()) return own_text(source, tokens, request.max_memory, backend, cache_folder);

  std::vector<Sequence> text = text_of_files(source, request.files, tokens);
  if (token_count(text) < tokens) {
    warn("the calibration files hold {} tokens of the {} wanted; more text would give a better model",
         format_count(token_count(text)), format_count(tokens));
  }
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
