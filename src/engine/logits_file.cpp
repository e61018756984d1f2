#include "engine/logits_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "base/progress.h"
#include "base/safe_write.h"
#include "engine/mtp_runner.h"
#include "engine/scheduler.h"
#include "format/safetensors.h"

namespace bitsmith {

namespace {

constexpr int64_t kLogitRowsAtOnce = 64;

// Returns its size.
int64_t write_logits_header(int64_t rows, int vocab, const File& file) {
  const TensorLayout layout{"logits", DType::kF32, {rows, vocab}};
  const std::string header = safetensors_header({&layout, 1}, "pt");
  file.write_at(0, header.data(), std::ssize(header));
  return std::ssize(header);
}

void write_logit_rows(const Model& model, Runner& runner, std::span<const Token> tokens, int64_t decode_from,
                      const File& file) {
  const int64_t count = std::ssize(tokens), row_bytes = model.config().vocab * int64_t{sizeof(float)};
  const int64_t start = write_logits_header(count, model.config().vocab, file);
  Progress progress("Logits", count);
  SequenceState state;
  std::vector<int64_t> rows;
  for (int64_t position = 0; position < count;) {
    const bool decoding = position >= decode_from;
    const int64_t length = decoding ? 1 : std::min(BatchLimits().chunk_alone, std::min(count, decode_from) - position);
    const Slice slice{&state, position, length};
    runner.run(tokens.subspan(position, length), {&slice, 1}, decoding ? Phase::kDecode : Phase::kPrompt);
    for (int64_t first = 0; first < length; first += kLogitRowsAtOnce) {
      rows.resize(std::min(kLogitRowsAtOnce, length - first));
      std::iota(rows.begin(), rows.end(), first);
      const Rows logits = runner.logits(rows);
      file.write_at(start + (position + first) * row_bytes, logits.data, logits.rows * row_bytes);
      progress.advance(logits.rows);
    }
    position += length;
  }
}

}  // namespace

std::vector<Token> read_token_ids(const fs::path& path, const ModelConfig& config) {
  const Json ids = read_json(path);
  if (!ids.is_array() || ids.empty()) {
    fail(ErrorKind::kInput, "{} is not a JSON array with at least one token id, such as [1, 2, 3]", path.string());
  }
  if (static_cast<int64_t>(ids.size()) > config.max_positions) {
    fail(ErrorKind::kInput, "{} has {} ids, but the model's context holds {}", path.string(), ids.size(),
         config.max_positions);
  }
  std::vector<Token> tokens;
  for (const Json& id : ids) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(config.vocab)) {
      fail(ErrorKind::kInput, "{}: item {} is {:.40}, but the model's ids are the whole numbers 0 to {}", path.string(),
           tokens.size(), dump_json(id), config.vocab - 1);
    }
    tokens.push_back(id.get<Token>());
  }
  return tokens;
}

bool holds_only_logits(const fs::path& path) {
  if (!fs::is_regular_file(path)) return false;
  if (fs::is_empty(path)) return true;
  try {
    const MappedFile file(path);
    const Safetensors stored = parse_safetensors(file.bytes(), path.string());
    return stored.tensors.size() == 1 && stored.tensors[0].name == "logits";
  } catch (const Error&) {
    return false;
  }
}

void write_logits(const Model& model, Backend& backend, Activations activations, std::span<const Token> tokens,
                  int64_t decode_from, const ModelWatch& source, const fs::path& path) {
  Runner runner(model, backend, activations);
  replace_file(path, [&](const File& file) {
    write_logit_rows(model, runner, tokens, decode_from, file);
    source.check();
  });
}

void write_mtp_logits(const Model& model, const MtpWeights& head, Backend& backend, Activations activations,
                      std::span<const Token> tokens, const ModelWatch& source, const fs::path& path) {
  Runner runner(model, backend, activations);
  MtpRunner mtp(model, head, runner);
  replace_file(path, [&](const File& file) {
    const int64_t rows = std::ssize(tokens) - 1, row_bytes = model.config().vocab * int64_t{sizeof(float)};
    const int64_t start = write_logits_header(rows, model.config().vocab, file);
    Progress progress("Logits", rows);
    SequenceState state;
    for (int64_t position = 0; position < rows; ++position, progress.advance()) {
      const Slice slice{&state, position, 1};
      runner.run(tokens.subspan(position, 1), {&slice, 1}, Phase::kDecode);
      mtp.follow(state, position, tokens.subspan(position, 1), runner.hidden(), Phase::kDecode);
      file.write_at(start + position * row_bytes, mtp.predict(state, position + 1, 0, tokens[position + 1]).data(),
                    row_bytes);
    }
    source.check();
  });
}

}  // namespace bitsmith
